use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, thread};

use flate2::write::GzEncoder;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

use super::*;
use crate::download::Fetch;
use crate::idx::Kind;

fn header(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

fn images(count: u32) -> Vec<u8> {
    [header(&[0x803, count, 28, 28]), (0..count as usize * PIXELS).map(|index| index as u8).collect()]
        .concat()
}

fn labels(count: u32) -> Vec<u8> {
    [header(&[0x801, count]), (0..count).map(|index| (index % 10) as u8).collect()].concat()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn contents() -> [Vec<u8>; 4] {
    [images(7), labels(7), images(3), labels(3)]
}

fn folder_of(place: impl Fn(&str) -> String, pack: fn(&[u8]) -> Vec<u8>) -> TempDir {
    let root = TempDir::new().unwrap();
    for (file, bytes) in FILES.iter().zip(contents()) {
        let path = root.path().join(place(file.name));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, pack(&bytes)).unwrap();
    }
    root
}

/// Loads as MNIST would be, but with the digests of `contents`.
fn load_from(root: &Path, mirrors: &[String]) -> Result<Data> {
    let digests = contents().map(|bytes| hex::encode(Sha256::digest(bytes)));
    let published = Published { mirror: "", sha256: digests.each_ref().map(String::as_str) };
    let fetch = Fetch { mirrors, idle_timeout: Duration::from_secs(3) };
    load_folder(root, "MNIST", Some(&published), &fetch, &mut |_| {})
}

#[test]
fn the_sample_is_the_start_of_mnist() {
    let data =
        load(&DataSource { dataset: Dataset::Sample, folder: None, mirrors: vec![] }, &mut |_| {}).unwrap();
    assert_eq!((data.train.labels.len(), data.test.labels.len()), (10_000, 2_000));
    assert_eq!(data.train.labels[..5], [5, 0, 4, 1, 9]);
    assert_eq!(data.test.labels[..5], [7, 2, 1, 0, 4]);
}

#[test]
fn every_way_of_keeping_the_files_gives_the_same_data() {
    let clean = load_from(folder_of(str::to_owned, <[u8]>::to_vec).path(), &[]).unwrap();
    assert_eq!(
        (clean.train.labels.len(), clean.test.pixels.len(), clean.is_published),
        (7, 3 * PIXELS, true)
    );
    let places: [fn(&str) -> String; 7] = [
        |name| name.to_owned(),
        |name| format!("{name}.gz"),
        |name| name.replace("-idx", ".idx"),
        |name| format!("{name}.gz").to_uppercase(),
        |name| format!("MNIST/raw/{name}"),
        |name| format!("mnist/{name}.gz"),
        |name| format!("raw/{name}"),
    ];
    for place in places {
        for pack in [gzip, <[u8]>::to_vec] {
            let root = folder_of(place, pack);
            let listing = || fs::read_dir(root.path()).unwrap().count();
            let before = listing();
            assert_eq!(load_from(root.path(), &[]).unwrap(), clean, "{}", place("x-idx"));
            assert_eq!(listing(), before, "a folder that is only read gains no file");
        }
    }
}

#[test]
fn a_bad_file_is_named_with_its_fault() {
    let huge = [header(&[0x803, 9_999_999, 28, 28]), vec![0; PIXELS]].concat();
    let cases = [
        (0, images(7)[..2000].to_vec(), "declares 7 examples, but it contains 2"),
        (0, gzip(&images(7))[..60].to_vec(), "is truncated"),
        (0, vec![], "is truncated"),
        (0, labels(7), "contains labels, not images"),
        (3, images(3), "contains images, not labels"),
        (1, labels(3), "has 3 labels"),
        (3, [header(&[0x801, 3]), vec![1, 10, 2]].concat(), "has label 10 at example 1"),
        (2, huge, "declares 9999999 examples, but it contains 1"),
        (2, header(&[0x803, u32::MAX, 28, 28]), "declares 4294967295 examples"),
        (2, header(&[0x803, 0, 28, 28]), "declares 0 examples"),
        (2, header(&[0x803, 1, 32, 32]), "32 x 32"),
        (1, [labels(7), vec![0]].concat(), "contains more than the 7"),
        (1, b"<html>Forbidden</html>".to_vec(), "is not an IDX file"),
    ];
    for (index, bytes, fault) in cases {
        let root = folder_of(str::to_owned, <[u8]>::to_vec);
        fs::write(root.path().join(FILES[index].name), bytes).unwrap();
        let error = load_from(root.path(), &[]).unwrap_err();
        assert!(error.message.contains(FILES[index].name) && error.message.contains(fault), "{error}");
        assert_eq!((error.exit_code(), error.fix.is_some()), (2, true));
    }
}

#[test]
fn own_files_are_never_completed_with_published_ones() {
    let root = TempDir::new().unwrap();
    fs::write(root.path().join(FILES[0].name), images(5)).unwrap();
    let (mirror, requests) = mirror(genuine);
    let error = load_from(root.path(), &[mirror]).unwrap_err();
    assert!(error.message.contains("is missing train-labels-idx1-ubyte, t10k-images"), "{error}");
    assert!(requests.lock().unwrap().is_empty());
}

/// A mirror on loopback, and the paths that it was asked for. With no answer it stalls.
fn mirror(answer: fn(usize) -> Option<(u16, Vec<u8>)>) -> (String, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let requests = Arc::new(Mutex::new(Vec::new()));
    let seen = Arc::clone(&requests);
    thread::spawn(move || {
        let mut stalled = Vec::new();
        for mut stream in listener.incoming().flatten() {
            let lines: Vec<_> = BufReader::new(&stream)
                .lines()
                .map_while(|line| line.ok().filter(|l| !l.is_empty()))
                .collect();
            seen.lock().unwrap().push(lines[0].clone());
            match answer(FILES.iter().position(|file| lines[0].contains(file.name)).unwrap()) {
                Some((status, body)) => {
                    let head = format!("HTTP/1.1 {status} X\r\nContent-Length: {}\r\n\r\n", body.len());
                    let _ = stream.write_all(&[head.into_bytes(), body].concat());
                }
                None => stalled.push(stream),
            }
        }
    });
    (url, requests)
}

fn genuine(index: usize) -> Option<(u16, Vec<u8>)> {
    thread::sleep(Duration::from_millis(50));
    Some((200, gzip(&contents()[index])))
}

#[test]
fn four_ranks_on_an_empty_folder_download_once() {
    let root = TempDir::new().unwrap();
    let folder = root.path().join("new");
    let (url, requests) = mirror(genuine);
    let mirrors = [url];
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert!(load_from(&folder, &mirrors).unwrap().is_published));
        }
    });
    assert_eq!(requests.lock().unwrap().len(), 4);
}

#[test]
fn bad_mirrors_are_skipped_and_leave_nothing() {
    let mut mirrors = vec![
        mirror(|_| None).0,
        mirror(|_| Some((403, vec![]))).0,
        mirror(|_| Some((200, b"<html>Sign in</html>".to_vec()))).0,
        mirror(|_| Some((200, gzip(&images(6))))).0,
    ];
    let root = TempDir::new().unwrap();
    let error = load_from(root.path(), &mirrors).unwrap_err();
    for cause in ["timeout", "403", "not an IDX file", "wrong SHA-256"] {
        assert!(error.message.contains(cause), "{cause}: {error}");
    }
    assert!(error.fix.unwrap().contains("--dataset sample"));
    let left: Vec<_> = fs::read_dir(root.path()).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    assert_eq!(left, [".download.lock"]);

    mirrors.push(mirror(genuine).0);
    assert!(load_from(root.path(), &mirrors[1..]).unwrap().is_published);
}

#[test]
fn an_https_mirror_uses_tls() {
    const HANDSHAKE: u8 = 22;
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}/", listener.local_addr().unwrap());
    let first_byte =
        thread::spawn(move || BufReader::new(listener.accept().unwrap().0).fill_buf().unwrap()[0]);
    let error = load_from(TempDir::new().unwrap().path(), &[url]).unwrap_err();
    assert!(error.message.contains("could not be downloaded"), "{error}");
    assert_eq!(first_byte.join().unwrap(), HANDSHAKE);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_file_is_read_whole_or_refused(count in 1..5u32, packed: bool, cut in 0..4000usize, flip in 0..16usize, byte: u8) {
        let original = images(count);
        let mut bytes = if packed { gzip(&original) } else { original.clone() };
        bytes[flip] ^= byte & 1;
        bytes.truncate(cut);
        if let Ok(file) = idx::read(&bytes[..], Kind::Images, "x") {
            prop_assert_eq!(&file.values[..], &original[16..]);
        }
    }
}
