//! Reads what a project installs: requirements files with their includes, and `pyproject.toml`.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use hpurun_core::text;
use pep440_rs::VersionSpecifiers;
use serde::Deserialize;
use toml::Spanned;

use crate::inputs::shown;
use crate::markers;

const MAX_BYTES: usize = 4 << 20;
/// The library adds one to parts of a version.
const MAX_DIGITS: usize = 18;

#[derive(Debug)]
pub struct Requirement {
    /// In lower case, with `-` between its words. It is empty among [`Requirements::others`].
    pub name: String,
    /// `None` for an address, or for what is no valid specifier.
    pub versions: Option<VersionSpecifiers>,
    pub text: String,
    /// With its marker and its options.
    pub whole: String,
    pub file: String,
    pub line: usize,
    /// A constraint limits a package's versions, but does not install it.
    pub installs: bool,
}

impl Requirement {
    /// Whether an installed version satisfies it.
    pub fn allows(&self, version: &str) -> bool {
        self.versions.as_ref().zip(version.parse().ok()).is_some_and(|(wanted, it)| wanted.contains(&it))
    }
}

#[derive(Default)]
pub struct Requirements {
    pub list: Vec<Requirement>,
    /// pip's options, local paths, and packages for other platforms.
    pub others: Vec<Requirement>,
    /// Files, each with the reason.
    pub unreadable: Vec<(String, String)>,
}

impl Requirements {
    /// Those of one folder. A file whose name says that it is for Gaudi stands in for all the others.
    pub fn of(folder: &Path) -> Self {
        let list = |folder: PathBuf, prefix: &str| -> Vec<PathBuf> {
            let entries = fs_err::read_dir(folder.join(".")).into_iter().flatten().flatten();
            let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
            let wanted =
                |name: &str| name.contains(prefix) && name.ends_with(".txt") && !name.starts_with('.');
            names.filter(|name| wanted(&name.to_lowercase())).map(|name| folder.join(name)).collect()
        };
        let mut files =
            [list(folder.to_owned(), "requirements"), list(folder.join("requirements"), "")].concat();
        files.push(folder.join("pyproject.toml"));
        files.retain(|file| file.is_file());
        files.sort();
        let for_gaudi = |file: &PathBuf| {
            let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
            ["gaudi", "hpu", "habana"].iter().any(|word| name.contains(word))
        };
        if files.iter().any(for_gaudi) {
            files.retain(for_gaudi);
        }
        Self::of_files(files)
    }

    pub fn of_files(files: Vec<PathBuf>) -> Self {
        let (mut all, mut seen) = (Self::default(), HashSet::new());
        let mut open: Vec<_> = files.into_iter().rev().map(|file| (file, true)).collect();
        while let Some((file, installs)) = open.pop() {
            if seen.insert(fs_err::canonicalize(&file).unwrap_or_else(|_| file.clone())) {
                open.extend(all.read(&file, installs));
            }
        }
        all
    }

    pub fn is_empty(&self) -> bool {
        self.list.is_empty() && self.unreadable.is_empty()
    }

    /// Returns the files that this one includes.
    fn read(&mut self, path: &Path, installs: bool) -> Vec<(PathBuf, bool)> {
        let source = if path.is_file() {
            text::read(path, MAX_BYTES).map_err(|error| error.message)
        } else {
            Err("there is no such file".to_owned())
        };
        let is_toml = path.extension().is_some_and(|extension| extension == "toml");
        let lines =
            source.and_then(|text| if is_toml { project_lines(&text) } else { Ok(logical_lines(&text)) });
        let lines = lines.unwrap_or_else(|reason| {
            self.unreadable.push((shown(path), reason));
            Vec::new()
        });
        let mut included = Vec::new();
        for (line, text) in lines {
            if let Some((name, required)) = include(&text) {
                included.push((path.with_file_name(name), installs && required));
            } else if !text.is_empty() {
                let (whole, file) = (text.split_whitespace().collect::<Vec<_>>().join(" "), shown(path));
                let (name, versions, text) = parse(&text).unwrap_or_default();
                let lines = if name.is_empty() { &mut self.others } else { &mut self.list };
                lines.push(Requirement { name, versions, text, whole, file, line, installs });
            }
        }
        included
    }
}

/// Without comments, and with continued lines joined. Each has the number of its first line.
fn logical_lines(text: &str) -> Vec<(usize, String)> {
    let (mut lines, mut continued) = (Vec::<(usize, String)>::new(), false);
    for (line, number) in text.replace("\r\n", "\n").split(['\n', '\r']).zip(1..) {
        let starts_comment = |(at, _): &(usize, _)| *at == 0 || line[..*at].ends_with(char::is_whitespace);
        let code =
            line[..line.match_indices('#').find(starts_comment).map_or(line.len(), |(at, _)| at)].trim_end();
        match lines.last_mut().filter(|_| continued) {
            Some((_, start)) => start.push_str(code.trim_end_matches('\\')),
            None => lines.push((number, code.trim_end_matches('\\').trim_start().to_owned())),
        }
        continued = code.ends_with('\\');
    }
    lines
}

/// The file of `-r FILE` or `-c FILE`, and whether it was the first.
fn include(line: &str) -> Option<(&str, bool)> {
    let options = [("--requirement", true), ("--constraint", false), ("-r", true), ("-c", false)];
    let (name, required) =
        options.iter().find_map(|(flag, required)| Some((line.strip_prefix(flag)?, required)))?;
    Some((name.trim_matches([' ', '\t', '=', '"', '\'']), *required)).filter(|_| !name.contains("://"))
}

/// The name, versions and text of a requirement that applies to a Gaudi node.
fn parse(line: &str) -> Option<(String, Option<VersionSpecifiers>, String)> {
    let line = line.split(" --").next()?;
    let (text, marker) = line.split_once(';').unwrap_or((line, ""));
    let text = text.trim();
    let is_name = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    let address = text.split_once("://").filter(|(before, _)| !before.contains('@')).map(|(_, address)| {
        // By custom, a repository or a wheel is called after its package.
        let last = address.split(['@', '#']).next().unwrap_or("").trim_end_matches('/').rsplit('/').next();
        let last = last.unwrap_or("").trim_end_matches(".git");
        let last = if last.ends_with(".whl") { last.split('-').next().unwrap_or("") } else { last };
        address.split_once("#egg=").map_or(last, |(_, name)| name)
    });
    let named = address.unwrap_or(text);
    let (name, rest) = named.split_at(named.find(|c| !is_name(c)).unwrap_or(named.len()));
    let rest =
        rest.split_once(']').map_or(rest, |(_, versions)| versions).trim_matches([' ', '\t', '(', ')']);
    let is_sane =
        address.is_none() && rest.split(|c: char| !c.is_ascii_digit()).all(|n| n.len() <= MAX_DIGITS);
    let versions = rest.trim_end_matches(',').parse().ok().filter(|_| is_sane);
    (name.starts_with(|c: char| c.is_ascii_alphanumeric()) && markers::holds(marker))
        .then(|| (name.to_lowercase().replace(['_', '.'], "-"), versions, text.to_owned()))
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Pyproject {
    project: Dependencies<Vec<Spanned<String>>>,
    tool: Tools,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Tools {
    poetry: Dependencies<BTreeMap<String, Spanned<toml::Value>>>,
}

#[derive(Default, Deserialize)]
struct Dependencies<T> {
    #[serde(default)]
    dependencies: T,
}

/// The dependencies of a `pyproject.toml`, as lines of a requirements file.
fn project_lines(text: &str) -> Result<Vec<(usize, String)>, String> {
    let Pyproject { project, tool } = toml::from_str(text).map_err(|error| error.message().to_owned())?;
    let ends: Vec<usize> = text.match_indices('\n').map(|(at, _)| at).collect();
    let line = |at: usize| ends.partition_point(|end| *end < at) + 1;
    let standard = project.dependencies.into_iter().map(|item| (line(item.span().start), item.into_inner()));
    let poetry = tool.poetry.dependencies.into_iter().filter_map(|(name, item)| {
        let value = item.get_ref();
        let versions = value.get("version").unwrap_or(value).as_str().map_or("@".to_owned(), poetry_versions);
        let optional = value.get("optional").and_then(toml::Value::as_bool) == Some(true);
        (!optional).then(|| (line(item.span().start), format!("{name}{versions}")))
    });
    Ok(standard.chain(poetry).collect())
}

/// Poetry's `^1.2` keeps the first part that is not zero, and `~1.2` the first two.
fn poetry_versions(versions: &str) -> String {
    let version = versions.trim_start_matches(['^', '~', ' ']);
    let parts: Vec<&str> = version.split('.').collect();
    let kept = match versions.chars().next() {
        Some('^') => parts.iter().take_while(|part| **part == "0").count() + 1,
        Some('~') if !version.starts_with('=') => 2,
        Some('0'..='9') => return format!("=={versions}"),
        _ => return versions.trim_start_matches('*').to_owned(),
    };
    format!(">={version},=={}.*", parts[..kept.min(parts.len())].join("."))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn brief(lines: Vec<(usize, String)>) -> Vec<String> {
        let show = |(line, text): (usize, String)| {
            let (name, versions, _) = parse(&text)?;
            Some(format!(
                "{line} {name} {}",
                versions.map_or("?".to_owned(), |versions| versions.to_string())
            ))
        };
        lines.into_iter().filter_map(show).collect()
    }

    #[test]
    fn requirements_as_people_write_them() {
        let text = "# a==1\r\nPyTorch_Lightning [extra] (>=2.0)  # why\r\n\r\ntorch==2.1.0 \\\r\n  --hash=sha256:0\r\n\
                    torch==1.0; os_name == 'nt'\n-e .\n--pre\nflash-attn @ https://example.org/a.whl\n\
                    git+https://example.org/b/apex.git@main\n-e git+https://example.org/c#egg=timm\nnumpy=1.2\ntqdm";
        assert_eq!(
            brief(logical_lines(text)),
            [
                "2 pytorch-lightning >=2.0",
                "4 torch ==2.1.0",
                "9 flash-attn ?",
                "10 apex ?",
                "11 timm ?",
                "12 numpy ?",
                "13 tqdm "
            ]
        );
        assert_eq!(include("--requirement=base.txt"), Some(("base.txt", true)));
        assert_eq!(include("-cpins.txt"), Some(("pins.txt", false)));
    }

    #[test]
    fn pyproject() {
        let text = "[project]\ndependencies = [\n  'torch>=2',\n]\n[tool.poetry.dependencies]\na = '^0.4.1'\n\
                    b = { version = '~2.1.3' }\nc = '1.0'\nd = '*'\ne = { version = '1', optional = true }\n";
        assert_eq!(
            brief(project_lines(text).unwrap()),
            ["3 torch >=2", "6 a ==0.4.*, >=0.4.1", "7 b ==2.1.*, >=2.1.3", "8 c ==1.0", "9 d "]
        );
        assert!(project_lines("[project]\ndependencies = 3").is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Default::default() })]

        #[test]
        fn layout_does_not_change_a_requirement(
            name in "[A-Za-z][a-z_.-]{0,6}[a-z]",
            versions in "(==|>=|<|~=)[1-9]\\.[0-9]",
            space in "[ \t]{0,2}",
            extra in "(\\[a,b\\])?",
            end in "( # c==1|; os_name == 'posix'| \\\\\n --hash=0)?\r?\n?",
        ) {
            let lines = logical_lines(&format!("{space}{name}{extra}{space}{versions}{space}{end}"));
            let name = name.to_lowercase().replace(['_', '.'], "-");
            prop_assert_eq!(brief(lines), [format!("1 {name} {versions}")]);
        }

        #[test]
        fn noise_never_panics(text in "([aé0.*;#@=<~^\\[\\]()'\\\\ \r\n]|://|-r|os_name|18446744073709551615){0,16}") {
            for (_, line) in logical_lines(&text) {
                include(&line);
                parse(&format!("a{}", poetry_versions(&line)));
                if let Some((_, Some(versions), _)) = parse(&line) {
                    pep440_rs::release_specifiers_to_ranges(versions);
                }
            }
        }
    }
}
