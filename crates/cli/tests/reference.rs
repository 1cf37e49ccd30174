//! Keeps the generated parts of the manual equal to the code. `UPDATE_DOCS=1 cargo test -p hpurun` renews them.

#![cfg(test)]

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use clap::{Arg, Command, CommandFactory, Parser};
use hpurun_node::gaudi::{
    EAGER_BY_DEFAULT, FIRST_WITHOUT_HOST_KEYS, LAST_FOR_FIRST_GENERATION, RELEASES, ReleaseFacts,
};
use hpurun_request::CommandLine;

const BEGIN: &str = "<!-- generated: UPDATE_DOCS=1 cargo test -p hpurun -->\n";
const END: &str = "<!-- end -->";

fn docs() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs")
}

fn hold(page: &str, generated: &str) {
    let path = docs().join(page);
    let text = fs::read_to_string(&path).unwrap();
    let (before, rest) = text.split_once(BEGIN).unwrap();
    let current =
        format!("{before}{BEGIN}\n{}\n\n{END}{}", generated.trim(), rest.split_once(END).unwrap().1);
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(path, current).unwrap();
    }
    assert!(text == current, "{page} is out of date: run `UPDATE_DOCS=1 cargo test -p hpurun`");
}

fn commands() -> Vec<Command> {
    let mut cli = CommandLine::command().disable_help_subcommand(true);
    cli.build();
    cli.get_subcommands().filter(|command| !command.is_hide_set()).cloned().collect()
}

fn flag_row(flag: &Arg) -> String {
    let short = flag.get_short().map(|short| format!("-{short}, ")).unwrap_or_default();
    let mut meaning = flag.get_help().map(ToString::to_string).unwrap_or_default();
    let mut default = String::new();
    if let Some((before, rest)) = meaning.clone().split_once(" [default: ") {
        let (stated, after) = rest.split_once(']').unwrap();
        (meaning, default) = (format!("{before}{after}"), stated.to_owned());
    }
    if flag.get_action().takes_values() {
        default.extend(flag.get_default_values().iter().map(|value| value.to_string_lossy()));
        let choices: Vec<_> =
            flag.get_possible_values().iter().map(|choice| format!("`{}`", choice.get_name())).collect();
        if !choices.is_empty() && !flag.is_hide_possible_values_set() {
            meaning += &format!(". One of {}", choices.join(", "));
        }
    }
    for alias in flag.get_visible_aliases().into_iter().flatten() {
        meaning += &format!(". Also `--{alias}`");
    }
    let cells = [format!("`{short}{flag}`"), default, meaning].map(|cell| cell.replace('|', "\\|"));
    format!("| {} |\n", cells.join(" | "))
}

#[test]
fn every_command_and_flag_is_listed() {
    let (mut index, mut sections) = ("| Command | Does |\n|---|---|\n".to_owned(), String::new());
    for mut command in commands() {
        let (name, about) = (command.get_name().to_owned(), command.get_about().unwrap().to_string());
        let usage = command.render_usage().to_string();
        index += &format!("| [`{name}`](#{name}) | {about} |\n");
        sections += &format!("\n## {name}\n\n{about}.\n\n```text\n{usage}\n```\n\n");
        sections += "| Argument | Default | Meaning |\n|---|---|---|\n";
        let is_own = |flag: &&Arg| !flag.is_hide_set() && !flag.is_global_set() && flag.get_id() != "help";
        sections.extend(command.get_arguments().filter(is_own).map(flag_row));
    }
    hold("reference/commands.md", &(index + &sections));
}

#[test]
fn every_flag_that_has_a_variable_is_listed() {
    let mut users = BTreeMap::<_, Vec<_>>::new();
    for command in commands() {
        for flag in command.get_arguments() {
            if let Some(variable) = flag.get_env() {
                let key = (variable.display().to_string(), flag.get_long().unwrap().to_owned());
                users.entry(key).or_default().push(command.get_name().to_owned());
            }
        }
    }
    let rows = users.iter().map(|((variable, flag), names)| {
        let names = if names.len() == commands().len() { "all".to_owned() } else { names.join(", ") };
        format!("| `{variable}` | `--{flag}` | {names} |\n")
    });
    hold(
        "reference/variables.md",
        &format!("| Variable | Flag | Commands |\n|---|---|---|\n{}", rows.collect::<String>()),
    );
}

#[test]
fn the_release_table_is_the_one_that_hpurun_uses() {
    let rows = RELEASES.map(|ReleaseFacts { release, version, torch, open_mpi }| {
        let mode = if release < EAGER_BY_DEFAULT { "lazy" } else { "eager" };
        let [first_generation, host_keys] =
            [release <= LAST_FOR_FIRST_GENERATION, release < FIRST_WITHOUT_HOST_KEYS]
                .map(|is_so| if is_so { "yes" } else { "no" });
        format!("| {version} | {torch} | {open_mpi} | {mode} | {first_generation} | {host_keys} |\n")
    });
    let heading =
        "| Gaudi software | PyTorch | Open MPI | Default mode | First-generation cards | SSH host keys |";
    hold("guides/gaudi.md", &format!("{heading}\n|---|---|---|---|---|---|\n{}", rows.concat()));
}

/// Most of these need a cluster or a card, so no other test runs them.
#[test]
fn every_hpurun_command_in_a_shell_block_parses() {
    let pages = ["..", ".", "guides", "tutorials", "commands", "reference", "development"]
        .iter()
        .flat_map(|folder| fs::read_dir(docs().join(folder)).unwrap());
    let mut parsed = 0;
    for page in
        pages.map(|entry| entry.unwrap().path()).filter(|path| path.extension() == Some("md".as_ref()))
    {
        let text = fs::read_to_string(&page).unwrap().replace("\\\n", "");
        // The reader's shell has this variable.
        let text = text.replace("--env HF_TOKEN ", "--env HF_TOKEN=x ");
        let blocks = text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
        for line in blocks.flat_map(str::lines).filter(|line| line.starts_with("hpurun ")) {
            let mut words = shlex::split(line).unwrap();
            words.truncate(
                words.iter().position(|word| [">", "&&", "|"].contains(&&**word)).unwrap_or(words.len()),
            );
            // What follows -- in `submit` and `manifest` is a command too.
            let job = words.iter().position(|word| word == "--").filter(|_| !line.contains("--from-sbatch"));
            for command in [0].into_iter().chain(job) {
                let outcome = CommandLine::try_parse_from(&words[command..]).map(drop);
                assert!(outcome.is_ok(), "{}: {line}\n{}", page.display(), outcome.unwrap_err());
            }
            parsed += 1;
        }
    }
    assert!(parsed > 40, "only {parsed} commands were found");
}
