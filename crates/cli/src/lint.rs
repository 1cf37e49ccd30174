//! `hpurun lint`

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use hpurun_core::{Error, Finding, Findings, Result, Severity, counted, text};
use hpurun_job::Site;
use hpurun_lint::MAX_BYTES;
use hpurun_request::Lint;

use crate::output;

pub fn run(args: &Lint) -> Result<u8> {
    if args.rules {
        return list_rules(args.json).map(|()| 0);
    }
    args.allow.iter().try_for_each(|name| hpurun_lint::rule(name).map(drop))?;
    let site = Site::load(args.site.as_deref())?;
    let (mut all, mut checked, mut unusable) = (Findings::default(), 0, false);
    let mut check = |path: &Path| -> Result<()> {
        let text = if path == "-" {
            text::read_from(std::io::stdin(), "-", MAX_BYTES)
        } else {
            text::read(path, MAX_BYTES)
        }?;
        let mut findings = hpurun_lint::lint(&path.to_string_lossy(), &text, &site)?;
        let with_secret = findings.iter().filter(|finding| finding.rule == hpurun_lint::SECRET_RULE);
        let hidden: HashSet<_> = with_secret.map(|finding| finding.line).collect();
        findings.retain(|finding| !args.allow.contains(&finding.rule));
        if !args.json {
            output::text(&with_source(&findings, &text, &hidden))?;
        }
        all.findings.extend(findings);
        checked += 1;
        Ok(())
    };
    for path in &args.paths {
        let outcomes = match files(path) {
            Ok(files) => files.iter().map(|file| check(file)).collect(),
            Err(error) => vec![Err(error)],
        };
        for error in outcomes.into_iter().filter_map(Result::err) {
            error.log();
            unusable = true;
        }
    }
    if args.json {
        output::json(&all)?;
    } else if checked > 0 {
        let [errors, warnings] = [Severity::Error, Severity::Warning]
            .map(|severity| counted(all.count(severity), &severity.to_string()));
        tracing::info!("{errors} and {warnings} in {}", counted(checked, "file"));
    }
    Ok(if unusable { 2 } else { all.exit_code() })
}

fn list_rules(json: bool) -> Result<()> {
    if json {
        return output::json(&serde_json::json!({ "rules": Vec::from_iter(hpurun_lint::rules()) }));
    }
    let row =
        |rule: &hpurun_lint::Rule| vec![rule.name.into(), rule.severity.to_string(), rule.summary.into()];
    output::text(&hpurun_report::table(&[], hpurun_lint::rules().map(row).collect()))
}

/// As for `kubectl -f`, a folder stands for the manifests directly in it.
fn files(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let entries = fs_err::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = entries.map_err(|error| Error::usage(error.to_string()))?;
    files.retain(|file| {
        file.extension().is_some_and(|found| {
            ["yaml", "yml", "json"].iter().any(|known| found.eq_ignore_ascii_case(known))
        })
    });
    files.sort();
    if files.is_empty() {
        return Err(Error::usage(format!("{} contains no .yaml, .yml or .json file", path.display()))
            .fix("name the files, or the folder that they are directly in"));
    }
    Ok(files)
}

fn with_source(findings: &[Finding], text: &str, hidden: &HashSet<Option<usize>>) -> String {
    let lines: Vec<&str> = text.lines().collect();
    let source = |finding: &Finding| {
        lines.get(finding.line.unwrap_or(1).saturating_sub(1)).copied().unwrap_or_default()
    };
    findings
        .iter()
        .map(|finding| {
            finding.with_source(Some(source(finding)).filter(|_| !hidden.contains(&finding.line))) + "\n"
        })
        .collect()
}
