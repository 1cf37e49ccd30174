//! Kubernetes' rules for names.

use hpurun_core::{Error, Result};

/// The longest DNS label, and the longest value of a Kubernetes label.
const LONGEST: usize = 63;

/// Makes a job's name from any text, short enough for every name derived from it.
pub fn name_from(text: &str) -> String {
    let lower = text.to_ascii_lowercase();
    let words: Vec<_> = lower.split(|c: char| !c.is_ascii_alphanumeric()).filter(|w| !w.is_empty()).collect();
    let mut name = words.join("-");
    if !name.starts_with(|c: char| c.is_ascii_lowercase()) {
        name.insert_str(0, "job-");
    }
    name.truncate(40);
    name.trim_end_matches('-').to_owned()
}

/// Whether text is a DNS label, as a namespace's or a volume's name must be.
pub fn is_label(text: &str) -> bool {
    text.len() <= LONGEST
        && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-')
        && !(text.is_empty() || text.starts_with('-') || text.ends_with('-'))
}

/// Whether text is a DNS name, as most objects' names must be.
pub fn is_object_name(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_label)
}

/// Whether text names a variable in every version of Kubernetes.
pub fn is_variable(text: &str) -> bool {
    is_key(text) && !text.starts_with(|c: char| c.is_ascii_digit())
}

/// Whether text can be a key of a Secret.
pub fn is_key(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        && !(text.is_empty() || text == "." || text.starts_with(".."))
}

/// Checks a job's name, and the longest host name that is made by adding `suffix` to it.
pub fn check_job_name(name: &str, suffix: &str) -> Result<()> {
    let room = LONGEST - suffix.len();
    let problem = if name.len() > room && suffix.is_empty() {
        format!("is longer than {room} characters")
    } else if name.len() > room {
        format!("is longer than {room} characters, which leaves no room for the host name NAME{suffix}")
    } else if !is_label(name) || !name.starts_with(|c: char| c.is_ascii_lowercase()) {
        "must be lower-case letters, digits and inner dashes, starting with a letter".to_owned()
    } else {
        return Ok(());
    };
    Err(Error::usage(format!("the name {name:?} {problem}")).fix(format!("--name {}", name_from(name))))
}
