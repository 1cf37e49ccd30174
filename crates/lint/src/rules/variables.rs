//! Variables that a script reads and nothing sets.

use std::collections::{HashMap, HashSet};

use hpurun_shell::{Script, Span, Statement, in_spans};

use crate::report::{Report, rules};
use crate::workload::{Container, Workload};

rules! {
    COMMENTED: Error "commented-out-variable" "A command uses a variable whose definition is commented out";
    UNSET: Warning "unset-variable" "A script in Intel's image uses a variable that is not set";
}

/// What the shell, Kubernetes, the MPI Operator and images set.
const PROVIDED: &str = "HOME HOSTNAME IFS LANG LINENO LOGNAME MPICC OLDPWD OPTARG OPTIND PIPESTATUS PPID PWD PYTHON \
    RANDOM REPLY SECONDS SHELL TERM TMPDIR EUID UID USER FUNCNAME OSTYPE EPOCHSECONDS JOB_COMPLETION_INDEX";
const PROVIDED_PREFIXES: &str = "BASH CUDA_ FI_ GC_ HABANA_ HL_ HYDRA_ I_MPI_ K_MPI_ KUBERNETES_ LD_ MPI_ NVIDIA_ OMPI_ \
    OPAL_ RDMA TCMALLOC_ LIBFABRIC_";

fn is_provided(name: &str) -> bool {
    PROVIDED.split(' ').any(|provided| provided == name)
        || PROVIDED_PREFIXES.split(' ').any(|prefix| name.starts_with(prefix))
        || ["PATH", "PYTHONPATH"].contains(&name)
        || name.contains("_SERVICE_")
        || !name.starts_with(char::is_alphabetic)
}

pub fn check(workload: &Workload, report: &mut Report) {
    let in_yaml = definitions(workload.comments.iter().map(|(line, text)| (*line, text.as_str())));
    for container in workload.containers().filter(|container| !container.has_hidden_variables()) {
        let Some(program) = container.program else { continue };
        let Ok(script) = &program.script else { continue };
        let comments =
            script.comments.iter().map(|span| (program.line(span.start), &script.text[span.clone()]));
        let in_script = definitions(comments);
        let mut known = defined(container, script);
        let printing = printing(script);
        for used in &script.uses {
            let name = used.name.as_str();
            if is_provided(name) || known.contains(name) {
                continue;
            }
            let line = program.line(used.span.start);
            match in_script.get(name).or(in_yaml.get(name)) {
                Some(_) if in_spans(&printing, used.span.start) => continue,
                Some(definition) => {
                    let message = format!(
                        "${name} is empty, because its definition on line {definition} is commented out"
                    );
                    report.add(COMMENTED, line, message, "uncomment the definition, or write the value here");
                }
                None if container.is_stock_image() => {
                    let fix = "set it under `env` or earlier in the script";
                    report.add(UNSET, line, format!("${name} is not set, so it is empty"), fix);
                }
                None => {}
            }
            known.insert(name);
        }
    }
}

/// The variables that are set somewhere, or that the script expects to be unset.
fn defined<'a>(container: &Container<'a>, script: &'a Script) -> HashSet<&'a str> {
    let mut names: HashSet<_> =
        container.node.items_at("env").iter().map(|variable| variable.text_at("name")).collect();
    names.extend(script.uses.iter().filter(|used| used.guarded).map(|used| used.name.as_str()));
    names.extend(script.all_statements().flat_map(Statement::defines));
    names
}

/// Where a script only prints, so that an empty value does no harm.
fn printing(script: &Script) -> Vec<Span> {
    let commands = script.statements.iter().flat_map(Statement::descendants).filter_map(Statement::command);
    commands
        .filter(|command| command.literal(0) == Some("echo"))
        .map(|command| command.span.clone())
        .collect()
}

/// The variables that comments would define as `- name: X` or as `export X=`, with their lines.
fn definitions<'a>(comments: impl Iterator<Item = (usize, &'a str)>) -> HashMap<&'a str, usize> {
    let mut found = HashMap::new();
    for (line, comment) in comments {
        for text in comment.split(['#', ';']) {
            let mut words = text
                .split_whitespace()
                .skip_while(|word| ["export", "declare", "readonly"].contains(word) || word.starts_with('-'));
            let name = match words.next() {
                Some("name:") => words.next().map(|name| name.trim_matches(['"', '\''])),
                first => first.and_then(|word| word.split_once('=')).map(|(name, _)| name),
            };
            found.extend(name.map(|name| (name, line)));
        }
    }
    found
}
