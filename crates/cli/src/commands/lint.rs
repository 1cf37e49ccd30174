//! `hpurun lint`

use std::fmt::Write;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use hpurun_core::{Error, Finding, Findings, Result, Severity, counted, variables};
use hpurun_job::Site;
use hpurun_report::one_line;

use crate::{logging, output};

const LONGEST_SHOWN_LINE: usize = 160;

#[derive(clap::Args)]
pub struct Args {
    /// YAML or JSON files, folders of them, or - for stdin
    #[arg(value_name = "FILE", required_unless_present = "rules")]
    paths: Vec<PathBuf>,

    /// The site whose nodes the jobs must fit
    #[arg(long, env = variables::SITE, value_name = "voyager|FILE")]
    site: Option<String>,

    /// Silence rules by name
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    allow: Vec<String>,

    /// List the rules
    #[arg(long, conflicts_with = "paths")]
    rules: bool,

    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<u8> {
    if args.rules {
        return list_rules(args.json).map(|()| 0);
    }
    args.allow.iter().try_for_each(|name| hpurun_lint::rule(name).map(drop))?;
    let site = Site::load(args.site.as_deref())?;
    let (mut all, mut checked, mut unusable) = (Findings::default(), 0, false);
    let mut check = |path: &Path| -> Result<()> {
        let text = read(path)?;
        let mut findings = hpurun_lint::lint(&path.to_string_lossy(), &text, &site)?;
        findings.retain(|finding| !args.allow.contains(&finding.rule));
        if !args.json {
            output::text(&with_source(&findings, &text))?;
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
            logging::report(&error);
            unusable = true;
        }
    }
    if args.json {
        output::json(&all)?;
    } else if checked > 0 {
        let [errors, warnings] = [Severity::Error, Severity::Warning].map(|severity| {
            let count = all.findings.iter().filter(|finding| finding.severity == severity).count();
            counted(count, &severity.to_string())
        });
        tracing::info!("{errors} and {warnings} in {}", counted(checked, "file"));
    }
    Ok(if unusable { 2 } else { all.exit_code() })
}

fn list_rules(json: bool) -> Result<()> {
    if json {
        return output::json(&serde_json::json!({ "rules": Vec::from_iter(hpurun_lint::rules()) }));
    }
    let line = |rule: &hpurun_lint::Rule| format!("{:<27}{:<9}{}\n", rule.name, rule.severity, rule.summary);
    output::text(&hpurun_lint::rules().map(line).collect::<String>())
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
        return Err(Error::usage(format!("{} holds no .yaml, .yml or .json file", path.display()))
            .fix("name the files, or the folder that they are directly in"));
    }
    Ok(files)
}

/// Reads one byte past the limit at most, so that a huge file or a device is refused at once.
fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let mut fill =
        |source: &mut dyn Read| source.take(hpurun_lint::MAX_BYTES as u64 + 1).read_to_end(&mut bytes);
    let outcome = if path == "-" {
        fill(&mut io::stdin())
    } else {
        fs_err::File::open(path).and_then(|mut file| fill(&mut file))
    };
    outcome.map_err(|error| Error::usage(error.to_string()).fix("check the file's name and permissions"))?;
    if bytes.len() > hpurun_lint::MAX_BYTES {
        return Ok(String::from_utf8_lossy(&bytes).into_owned());
    }
    String::from_utf8(bytes)
        .map_err(|_| Error::usage(format!("{} is not UTF-8 text", path.display())).fix("save it as UTF-8"))
}

fn with_source(findings: &[Finding], text: &str) -> String {
    let lines: Vec<&str> = text.lines().collect();
    let mut shown = String::new();
    for Finding { rule, severity, message, fix, file, line } in findings {
        let (file, line) = (file.as_deref().unwrap_or_default(), line.unwrap_or(1));
        let source = lines.get(line.saturating_sub(1)).map_or("", |source| source.trim());
        let source: String = source.chars().filter(|c| !c.is_control()).take(LONGEST_SHOWN_LINE).collect();
        let [message, fix] = [message, fix].map(|text| one_line(text));
        let _ = writeln!(shown, "{file}:{line}: {severity}[{rule}]: {message}\n    | {source}\n  fix: {fix}");
    }
    shown
}
