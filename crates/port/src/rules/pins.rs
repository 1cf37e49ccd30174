//! What a project installs, held against what a Gaudi and the project's frameworks need.

use hpurun_core::{Finding, Severity};
use pep440_rs::{Version, VersionSpecifiers, release_specifiers_to_ranges as ranges};

use super::blockers;
use crate::frameworks::{Framework, Package};
use crate::report::excerpt;
use crate::requirements::{Requirement, Requirements};

pub const RULE: &str = "requirement";
/// What Intel's images for Gaudi software 1.21 hold. Each of the others requires its own torch.
const IN_THE_IMAGE: [(&str, [u64; 3]); 3] =
    [("torch", [2, 6, 0]), ("torchvision", [0, 21, 0]), ("torchaudio", [2, 6, 0])];
const APART: &str = "to keep this file for GPUs, make the change in a copy named requirements-gaudi.txt";

fn on(requirement: &Requirement, severity: Severity, message: String, fix: String) -> Finding {
    Finding::new(RULE, severity, message, fix).at(&requirement.file, requirement.line)
}

/// The lines that are wrong for a Gaudi whatever the code does.
pub fn findings(requirements: &Requirements) -> Vec<Finding> {
    let judge = |requirement: &Requirement| {
        let Requirement { name, versions, text, installs, .. } = requirement;
        if let Some((_, release)) = IN_THE_IMAGE.iter().find(|(package, _)| package == name) {
            let release = Version::new(release);
            if versions.as_ref().is_some_and(|versions| versions.contains(&release)) {
                return None;
            }
            let message = format!(
                "`{}` makes pip replace Intel's PyTorch with one that cannot use a Gaudi",
                excerpt(text)
            );
            let fix = format!("remove it: Gaudi software 1.21 goes with {name} {release}; {APART}");
            return Some(on(requirement, Severity::Error, message, fix));
        }
        let fix = format!("remove it, and {}", blockers::instead_of_package(name).filter(|_| *installs)?);
        Some(on(requirement, Severity::Warning, format!("`{name}` is built for NVIDIA GPUs"), fix))
    };
    let mut findings: Vec<_> = requirements.list.iter().filter_map(judge).collect();
    // `pip freeze` lists a dozen of NVIDIA's libraries, which go together.
    findings.dedup_by(|later, earlier| later.fix == earlier.fix && later.fix.contains("NVIDIA's"));
    findings.extend(requirements.unreadable.iter().map(|(file, reason)| {
        let message = format!("these requirements were not checked: {reason}");
        let finding = Finding::new("unreadable", Severity::Warning, message, "correct the file, or its name");
        Finding { file: Some(file.clone()), ..finding }
    }));
    findings
}

/// Turns the finding that a framework is used into what the requirements make of it.
pub fn judge(used: Finding, framework: &Framework, requirements: &Requirements) -> Vec<Finding> {
    let lines = |package: &Package| -> Vec<&Requirement> {
        requirements.list.iter().filter(|requirement| requirement.name == package.name).collect()
    };
    if framework.packages.iter().all(|package| lines(package).is_empty()) {
        return vec![used];
    }
    // Such a package brings its own limits for the others.
    let is_limited = |package: &Package| !package.added && framework.packages.iter().any(|other| other.added);
    let mut findings = Vec::new();
    for package in framework.packages {
        let (lines, wanted) = (lines(package), package.wanted());
        let mut error = |line: &Requirement, what: &str| {
            let message = format!("`{}` {what}: {}", excerpt(&line.text), framework.problem);
            let fix = format!("write `{wanted}`{}; {APART}", framework.caveat);
            findings.push(on(line, Severity::Error, message, fix));
        };
        let wrong: Vec<_> =
            lines.iter().filter(|line| excludes(line, &wanted[package.name.len()..])).collect();
        wrong.iter().for_each(|line| error(line, "rules out the releases that work"));
        // pip takes the newest release that every line allows.
        let too_new =
            package.end.is_some_and(|end| !lines.iter().any(|line| excludes(line, &format!(">={end}"))));
        if let Some(line) = lines.first().filter(|_| wrong.is_empty() && too_new && !is_limited(package)) {
            error(line, "lets pip install a release that is too new");
        }
        if package.added && !lines.iter().any(|line| line.installs) {
            let message = format!("{}, and the project's requirements lack {}", used.message, package.name);
            let fix = format!("add `{wanted}` to them{}", framework.caveat);
            findings.push(Finding { severity: Severity::Error, message, fix, ..used.clone() });
        }
    }
    if findings.is_empty() {
        let fix = "none needed, once the project's requirements are installed".to_owned();
        findings.push(Finding { severity: Severity::Note, fix, ..used });
    }
    findings
}

/// Whether a line allows none of these releases.
fn excludes(line: &Requirement, releases: &str) -> bool {
    let (Some(allowed), Ok(releases)) = (line.versions.clone(), releases.parse::<VersionSpecifiers>()) else {
        return false;
    };
    ranges(allowed).is_disjoint(&ranges(releases))
}
