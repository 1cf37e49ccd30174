//! Kubernetes' rules for names.

use hpurun_core::{Error, Result};
use hpurun_job::{MAX_LABEL_LENGTH, is_dns_label, name_from};

/// Whether text names a variable in every version of Kubernetes.
pub fn is_variable(text: &str) -> bool {
    is_key(text) && !text.starts_with(|c: char| c.is_ascii_digit())
}

pub fn is_key(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        && !(text.is_empty() || text == "." || text.starts_with(".."))
}

/// Checks a job's name, and the longest host name that is made by adding `suffix` to it.
pub fn check_job_name(name: &str, suffix: &str) -> Result<()> {
    let room = MAX_LABEL_LENGTH - suffix.len();
    let problem = if name.len() > room && suffix.is_empty() {
        format!("is longer than {room} characters")
    } else if name.len() > room {
        format!("is longer than {room} characters, so the host name NAME{suffix} would be too long")
    } else if !is_dns_label(name) || !name.starts_with(|c: char| c.is_ascii_lowercase()) {
        "must contain only lowercase letters, digits and dashes, start with a letter, and not end with a dash"
            .to_owned()
    } else {
        return Ok(());
    };
    Err(Error::usage(format!("the name {name:?} {problem}")).fix(format!("--name {}", name_from(name))))
}
