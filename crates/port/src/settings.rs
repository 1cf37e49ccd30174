//! Configuration files, which may choose CUDA on a script's behalf.

use hpurun_core::{Finding, Severity};

use crate::report::excerpt;

pub const EXTENSIONS: [&str; 7] = ["yaml", "yml", "json", "toml", "ini", "cfg", "gin"];

/// A larger file holds data, not settings.
pub const MAX_BYTES: usize = 1 << 20;

/// Reports each `key: cuda`, `key = "cuda:0"` or `"key": "nccl"`.
pub fn findings(text: &str) -> Vec<Finding> {
    let chooses_cuda = |setting: &str| {
        let value = setting
            .split_once([':', '='])
            .map_or("", |(_, value)| value.trim_matches([' ', '\t', '"', '\'']));
        let (kind, number) = value.split_once(':').unwrap_or((value, ""));
        matches!(kind, "cuda" | "nccl") && number.bytes().all(|digit| digit.is_ascii_digit())
    };
    let settings = text.lines().zip(1..).filter_map(|(line, number)| {
        Some((line.split('#').next()?.split([',', '{', '}']).find(|setting| chooses_cuda(setting))?, number))
    });
    let finding = |(setting, line)| {
        let message = format!("`{}` selects CUDA in a configuration file", excerpt(setting));
        let fix = "for a Gaudi, set the device to hpu, without an index, and the backend to hccl";
        Finding { line: Some(line), ..Finding::new("settings-file", Severity::Warning, message, fix) }
    };
    settings.map(finding).collect()
}
