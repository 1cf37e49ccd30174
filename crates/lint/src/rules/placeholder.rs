//! A placeholder for the user's name, copied from an example.

use crate::report::{Report, rules};
use crate::workload::Workload;
use crate::yaml::Node;

rules! {
    PLACEHOLDER: Error "placeholder" "A placeholder such as `yourusername` is left in the namespace, the service account or a host path";
}

/// Compared in lower case, longer forms first.
const PLACEHOLDERS: [&str; 18] = [
    "yourusername",
    "your-username",
    "your_username",
    "your-user-name",
    "your_user_name",
    "youruser",
    "your-user",
    "your_user",
    "myusername",
    "<username>",
    "<user>",
    "${username}",
    "${user}",
    "$(user)",
    "$user",
    "username",
    "changeme",
    "change-me",
];

/// The placeholder in a name or path, as it is written.
pub fn in_field(text: &str) -> Option<&str> {
    let lower = text.to_ascii_lowercase();
    PLACEHOLDERS.iter().find_map(|placeholder| {
        let start = lower.find(placeholder)?;
        let end = start + placeholder.len();
        let joined =
            text[..start].ends_with(char::is_alphanumeric) || text[end..].starts_with(char::is_alphanumeric);
        (!joined).then(|| &text[start..end])
    })
}

pub fn check(workload: &Workload, report: &mut Report) {
    let mut fields = Vec::from_iter(workload.root.at("metadata.namespace"));
    for pod in &workload.pods {
        fields.extend(pod.spec.get("serviceAccountName"));
        fields.extend(pod.spec.items_at("volumes").iter().filter_map(|volume| volume.at("hostPath.path")));
    }
    // The job would run under such a name, unless the name is invalid.
    let is_invalid = |name: &&Node| name.text().contains(|c: char| "<$_".contains(c) || c.is_uppercase());
    fields.extend(workload.root.at("metadata.name").filter(is_invalid));
    let first = fields.into_iter().filter_map(|field| Some((field.line, in_field(field.text())?))).min();
    if let Some((line, placeholder)) = first {
        let places =
            workload.root.scalars().into_iter().map(Node::text).map(|text| text.matches(placeholder).count());
        let message = format!(
            "`{placeholder}` is a placeholder for your user name, and appears in {}",
            hpurun_core::counted(places.sum::<usize>(), "place")
        );
        let fix = "replace it everywhere with the name that `whoami` prints on the login node";
        report.add(PLACEHOLDER, line, message, fix);
    }
}
