//! Names of jobs and hosts, which must be valid in DNS.

/// The longest DNS label, and the longest value of a Kubernetes label.
pub const MAX_LABEL_LENGTH: usize = 63;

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
pub fn is_dns_label(text: &str) -> bool {
    text.len() <= MAX_LABEL_LENGTH
        && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-')
        && !(text.is_empty() || text.starts_with('-') || text.ends_with('-'))
}

/// Whether text is a DNS name, as most objects' names must be.
pub fn is_object_name(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_dns_label)
}
