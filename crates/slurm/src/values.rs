//! Slurm's formats for counts, times, sizes, arrays and lists of hosts.

use std::collections::BTreeSet;
use std::time::Duration;

use hpurun_job::Bytes;

/// Above any cluster, and low enough that products of two counts do not overflow.
const MAX_COUNT: u32 = 65_535;
/// Slurm's own ceiling on MaxArraySize, and Kubernetes' on an indexed Job.
const MAX_INDEX: u32 = 4_000_000;
const MAX_ARRAY_SIZE: usize = 100_000;
const MAX_HOSTS: usize = 4096;

fn digits<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

pub fn count(text: &str) -> Option<u32> {
    digits(text).filter(|count| (1..=MAX_COUNT).contains(count))
}

/// The minimum of `2`, `2-4` or `2,4,8`.
pub fn nodes(text: &str) -> Option<u32> {
    text.split(['-', ',', ':']).map(count).collect::<Option<Vec<_>>>()?.first().copied()
}

/// A time limit, rounded up to minutes. Zero is none.
pub fn time(text: &str) -> Option<Duration> {
    if ["-1", "infinite", "unlimited"].contains(&text.to_lowercase().as_str()) {
        return Some(Duration::ZERO);
    }
    let (days, clock) = text.split_once('-').map_or((None, text), |(days, clock)| (Some(days), clock));
    let fields: Vec<u64> = days
        .into_iter()
        .chain(clock.split(':'))
        .map(|field| digits::<u32>(field).map(u64::from))
        .collect::<Option<_>>()?;
    let units: &[u64] = match (days, fields.len()) {
        (Some(_), ..=4) => &[86_400, 3600, 60, 1],
        (None, 3) => &[3600, 60, 1],
        (None, ..=2) => &[60, 1],
        _ => return None,
    };
    let seconds: u64 = fields.iter().zip(units).map(|(field, unit)| field * unit).sum();
    Some(Duration::from_secs(seconds.next_multiple_of(60)))
}

/// Mebibytes unless a unit follows. All units are powers of 1024.
pub fn memory(text: &str) -> Option<Bytes> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let shift = match unit.to_uppercase().as_str() {
        "K" | "KB" | "KIB" => 10,
        "" | "M" | "MB" | "MIB" => 20,
        "G" | "GB" | "GIB" => 30,
        "T" | "TB" | "TIB" => 40,
        _ => return None,
    };
    digits::<u64>(number)?.checked_mul(1 << shift)?.checked_next_multiple_of(1 << 20).map(Bytes)
}

/// The sorted indices of `0-15:4,20%2`, and how many may run at once.
pub fn array(text: &str) -> Option<(Vec<u32>, Option<u32>)> {
    let (ranges, limit) = match text.split_once('%') {
        Some((ranges, limit)) => (ranges, Some(digits(limit)?).filter(|limit| *limit > 0)),
        None => (text, None),
    };
    let (mut indices, mut listed) = (BTreeSet::new(), 0);
    for part in ranges.trim_matches(['[', ']']).split(',') {
        let (range, step) = part.split_once(':').unwrap_or((part, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last, step): (u32, u32, usize) = (digits(first)?, digits(last)?, digits(step)?);
        listed += last.checked_sub(first).filter(|_| last <= MAX_INDEX)? as usize
            / Some(step).filter(|step| *step > 0)?
            + 1;
        if listed > MAX_ARRAY_SIZE {
            return None;
        }
        indices.extend((first..=last).step_by(step));
    }
    Some((indices.into_iter().collect(), limit))
}

/// The names in `gpu[01-03,07],login`, in lower case.
pub fn hosts(text: &str) -> Option<Vec<String>> {
    let (mut hosts, mut open) = (Vec::new(), vec![String::new()]);
    let mut rest = text;
    loop {
        let (plain, after) = rest.split_at(rest.find([',', '[']).unwrap_or(rest.len()));
        open.iter_mut().for_each(|host| host.push_str(&plain.to_lowercase()));
        if let Some(bracketed) = after.strip_prefix('[') {
            let ranges;
            (ranges, rest) = bracketed.split_once(']')?;
            let mut longer = Vec::new();
            for range in ranges.split(',') {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                for number in digits::<u32>(first).filter(|_| first.len() < 10)?..=digits(last)? {
                    longer.extend(open.iter().map(|host| format!("{host}{number:00$}", first.len())));
                    (longer.len() + hosts.len() <= MAX_HOSTS).then_some(())?;
                }
            }
            open = Some(longer).filter(|longer| longer.first().is_some_and(|host| host.len() < 254))?;
            continue;
        }
        hosts.extend(
            std::mem::replace(&mut open, vec![String::new()]).into_iter().filter(|host| !host.is_empty()),
        );
        match after.strip_prefix(',') {
            Some(next) => rest = next,
            None => return hosts.iter().all(|host| hpurun_job::is_object_name(host)).then_some(hosts),
        }
    }
}

/// A signal before the time limit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signal {
    /// Without `SIG`.
    pub name: String,
    /// Whether the script itself gets it, and not what it has launched.
    pub to_script: bool,
    pub ahead: Duration,
}

impl Signal {
    /// Whether hpurun passes it on as it is. Slurm knows these by name, and any signal by its number.
    pub fn reaches_ranks(&self) -> bool {
        let is_warning = |number: i32| hpurun_core::signals::warnings().any(|warning| warning == number);
        ["TERM", "INT", "QUIT", "USR1", "USR2", "XCPU", "ALRM", "URG"].contains(&self.name.as_str())
            || self.name.parse().is_ok_and(is_warning)
    }
}

/// `[R|B:]SIGNAL[@SECONDS]`.
pub fn signal(text: &str) -> Option<Signal> {
    let text = text.to_uppercase();
    let (flags, rest) = text.split_once(':').unwrap_or(("", &text));
    let (name, ahead) = rest.split_once('@').unwrap_or((rest, "60"));
    let name = match name.trim_start_matches("SIG") {
        "2" => "INT",
        "3" => "QUIT",
        "10" => "USR1",
        "12" => "USR2",
        "15" => "TERM",
        name => name,
    };
    let valid = !name.is_empty()
        && name.chars().all(char::is_alphanumeric)
        && flags.chars().all(|flag| "BR".contains(flag));
    let ahead = Duration::from_secs(digits::<u16>(ahead).filter(|_| valid)?.into());
    Some(Signal { name: name.into(), to_script: flags.contains('B'), ahead })
}

pub struct Resource<'a> {
    pub name: &'a str,
    pub kind: Option<&'a str>,
    pub count: u32,
}

/// `gpu`, `gpu:2`, `gpu:a100` or `gres/gpu:a100=2`.
pub fn resource(text: &str) -> Option<Resource<'_>> {
    let text = text.strip_prefix("gres/").or(text.strip_prefix("gres:")).unwrap_or(text);
    let mut fields: Vec<&str> = text.split([':', '=']).collect();
    let number = |text: &str| digits::<u32>(text.trim_end_matches(['k', 'K', 'm', 'M', 'g', 'G', 't', 'T']));
    let count = fields.pop_if(|last| number(last).is_some()).and_then(number).unwrap_or(1);
    match fields[..] {
        [name] | [name, _] if !text.contains('$') => {
            Some(Resource { name, kind: fields.get(1).copied(), count })
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_time_format() {
        let minutes = |text| time(text).map(|time| time.as_secs() / 60);
        let formats = ["90", "90:00", "1:30:00", "0-1:30", "0-01:29:01"];
        assert_eq!(formats.map(minutes), [Some(90); 5]);
        assert_eq!(["2-0", "1-24", "48:00:00"].map(minutes), [Some(2880); 3]);
        assert_eq!(["0", "UNLIMITED", "infinite", "-1"].map(minutes), [Some(0); 4]);
        assert_eq!(["", "2h", "1:2:3:4", "1-2-3", "1.5", "+5"].map(minutes), [None; 6]);
    }

    #[test]
    fn every_memory_format() {
        assert_eq!(["2048", "2048M", "2g", "2GB", "2097152K"].map(memory), [Some(Bytes::gib(2)); 5]);
        assert_eq!([memory("1T"), memory("1k")], [Some(Bytes::gib(1024)), Some(Bytes::mib(1))]);
        assert_eq!(["", "G", "1.5G", "2X", "99999999999T"].map(memory), [None; 5]);
    }

    #[test]
    fn arrays_and_hosts() {
        assert_eq!(array("0-15:4,6,4%2"), Some((vec![0, 4, 6, 8, 12], Some(2))));
        assert_eq!(["", "3-1", "1-4:0", "0-100000", "1%"].map(array), [const { None }; 5]);
        assert_eq!(
            hosts("GPU[08-10,3],r[1-2]n[5],login").unwrap(),
            ["gpu08", "gpu09", "gpu10", "gpu3", "r1n5", "r2n5", "login"]
        );
        assert_eq!(["n[1-", "n[3-1]", "n[1-99][1-99]", "/a/file"].map(hosts), [const { None }; 4]);
    }
}
