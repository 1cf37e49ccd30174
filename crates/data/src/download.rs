//! One locked, verified, atomic download for any number of ranks.

use std::io::Read;
use std::time::Duration;

use hpurun_core::{Error, Result, files};
use ureq::tls::{RootCerts, TlsConfig};

use crate::catalog::{FILES, File, Published};
use crate::folder::Found;
use crate::idx;

/// How long a mirror may send nothing.
pub(crate) const IDLE_TIMEOUT: Duration = Duration::from_secs(15);
/// Ends a download from a very slow mirror.
const TOTAL_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// The largest file is 47 MB unpacked.
const MAX_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    pub url: &'a str,
    /// Bytes so far: 0 once, as it begins.
    pub received: u64,
    /// Bytes in all, if the mirror says.
    pub total: Option<u64>,
}

pub(crate) struct Fetch<'a> {
    pub mirrors: &'a [String],
    pub idle_timeout: Duration,
}

impl Fetch<'_> {
    /// Adds the files that are missing, provided that those present belong to the same data set.
    pub fn complete(
        &self,
        found: &Found,
        published: &Published<'_>,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<()> {
        let mut missing = Vec::new();
        for ((file, path), sha256) in FILES.iter().zip(&found.files).zip(published.sha256) {
            match path {
                Some(path) if idx::read_file(path, file.kind)?.sha256 != sha256 => {
                    return Err(found.incomplete());
                }
                Some(_) => {}
                None => missing.push((file, sha256)),
            }
        }
        let locked = (fs_err::create_dir_all(&found.folder).map_err(Error::from))
            .and_then(|()| files::lock(&found.folder.join(".download.lock")));
        let _lock = locked.map_err(|error| {
            let incomplete = found.incomplete();
            Error {
                message: format!("{incomplete}, and nothing can be downloaded there: {error}"),
                ..incomplete
            }
        })?;

        let mut failures = Vec::new();
        let mut mirrors = self.mirrors.iter().peekable();
        for (file, sha256) in missing {
            let path = found.folder.join(format!("{}.gz", file.name));
            // Another rank may have fetched it while this one waited for the lock.
            while !path.exists() {
                let Some(mirror) = mirrors.peek() else { return Err(offline(file, &failures)) };
                let url = format!("{}/{}.gz", mirror.trim_end_matches('/'), file.name);
                match self.get(&url, progress).and_then(|bytes| verified(bytes, file, sha256)) {
                    Ok(bytes) => files::write_atomic(&path, &bytes)?,
                    Err(why) => {
                        failures.push(format!("{url}: {why}"));
                        mirrors.next();
                    }
                }
            }
        }
        Ok(())
    }

    fn get(&self, url: &str, progress: &mut dyn FnMut(Progress<'_>)) -> std::result::Result<Vec<u8>, String> {
        #[expect(
            deprecated,
            reason = "ring has no post-quantum ciphers, which public files with digests do not need"
        )]
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into())
            .root_certs(RootCerts::PlatformVerifier);
        let agent: ureq::Agent = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .timeout_resolve(Some(self.idle_timeout))
            .timeout_connect(Some(self.idle_timeout))
            .timeout_per_read(Some(self.idle_timeout))
            .timeout_global(Some(TOTAL_TIMEOUT))
            .build()
            .into();
        progress(Progress { url, received: 0, total: None });
        let body = agent.get(url).call().map_err(|error| error.to_string())?.into_body();
        let total = body.content_length();
        let mut reader = body.into_with_config().limit(MAX_BYTES).reader();
        let mut bytes = Vec::new();
        while (&mut reader).take(1 << 16).read_to_end(&mut bytes).map_err(|error| error.to_string())? > 0 {
            progress(Progress { url, received: bytes.len() as u64, total });
        }
        Ok(bytes)
    }
}

fn verified(bytes: Vec<u8>, file: &File, sha256: &str) -> std::result::Result<Vec<u8>, String> {
    let read = idx::read(&bytes[..], file.kind, "the response").map_err(|error| error.message)?;
    if read.sha256 == sha256 { Ok(bytes) } else { Err("the response has the wrong SHA-256".to_owned()) }
}

fn offline(file: &File, failures: &[String]) -> Error {
    Error::failed(format!("{} could not be downloaded\n  {}", file.name, failures.join("\n  "))).fix(
        "to work offline, use --dataset sample, or copy the four IDX files to a folder and pass --data-path; \
         or pass another source with --mirror URL",
    )
}
