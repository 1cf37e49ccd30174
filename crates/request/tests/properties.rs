//! A request and its arguments say the same, for every command and flag. A new flag needs no change here, unless it
//! accepts none of the values below.

#![cfg(test)]

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use clap::{Arg, Command, CommandFactory, FromArgMatches};
use hpurun_request::{CommandLine, RankCount, Request};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{RngSeed, TestRunner};

const VALUES: [&str; 18] = [
    "1",
    "16",
    "0.25",
    "1e-7",
    "2,8",
    "1h30m",
    "00:02:00",
    "1.19",
    "64Gi",
    "6%2",
    "A=b/c",
    "cpu,cuda:tch",
    "a b",
    "-n",
    "--",
    "",
    "é'\"$\n",
    "x=--y",
];

fn grammar() -> Command {
    let without_variables = |command: Command| command.mut_args(|flag| flag.env(None));
    let mut grammar = without_variables(CommandLine::command()).mut_subcommands(without_variables);
    grammar = grammar.no_binary_name(true).disable_help_subcommand(true);
    grammar.build();
    grammar
}

/// The ways to give an argument: with each of its choices, or with each value.
fn uses(flag: &Arg) -> Vec<Vec<OsString>> {
    let choices: Vec<OsString> = flag.get_possible_values().iter().map(|it| it.get_name().into()).collect();
    let any = VALUES.map(OsString::from).into_iter().chain([OsString::from_vec(b"\xff".into())]);
    let values = if choices.is_empty() { any.collect() } else { choices };
    match flag.get_long() {
        Some(long) if !flag.get_action().takes_values() => vec![vec![format!("--{long}").into()]],
        Some(long) => values
            .into_iter()
            .map(|it| vec![OsString::from_iter([format!("--{long}=").into(), it])])
            .collect(),
        None => values.into_iter().map(|value| vec!["--".into(), value, "--json".into()]).collect(),
    }
}

#[test]
fn every_request_is_parsed_back_from_its_arguments() {
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 40,
        ..Default::default()
    };
    let whole = grammar();
    for command in whole.get_subcommands() {
        let is_own = |flag: &&Arg| !flag.is_global_set() && flag.get_id() != "help";
        let flags: Vec<_> = command.get_arguments().filter(is_own).collect();
        let grammar = std::cell::RefCell::new(whole.clone());
        let parse = |options: &[OsString], last: &[OsString]| {
            let args = [&[command.get_name().into()], options, last].concat();
            let matches = grammar.borrow_mut().try_get_matches_from_mut(args).ok()?;
            Some(CommandLine::from_arg_matches(&matches).ok()?.request)
        };
        // The least that each command needs.
        let starts = [
            "",
            "-- x",
            "-- bash",
            "--cards=1",
            "--cards=1 -- x",
            "--rules",
            "--install",
            "--cards=1 --shell",
            "--requirements=a --sha256=b --into=c",
        ];
        let starts: Vec<(Vec<OsString>, Vec<OsString>)> = (starts.iter())
            .map(|start| start.split_whitespace().map(OsString::from).partition(|word| word.len() > 4))
            .filter(|(options, last): &(Vec<_>, Vec<_>)| parse(options, last).is_some())
            .collect();
        let used = std::cell::RefCell::new(BTreeSet::new());
        let picks = (any::<Index>(), prop::collection::vec(any::<(Index, Index)>(), 2 * flags.len()));
        let outcome = TestRunner::new(config.clone()).run(&picks, |(start, picks)| {
            let (mut options, mut last) = start.get(&starts).clone();
            // Each pick is kept if the command still accepts it.
            for (flag, first_use) in picks {
                let flag: &Arg = flags[flag.index(flags.len())];
                let mut uses = uses(flag);
                let first_use = first_use.index(uses.len());
                uses.rotate_left(first_use);
                let tries = uses.into_iter().take(6).flat_map(|words| match flag.is_positional() {
                    true => vec![(options.clone(), words.clone()), (options.clone(), words[..2].into())],
                    false => vec![([&options[..], &words].concat(), last.clone())],
                });
                if let Some(accepted) =
                    tries.collect::<Vec<_>>().into_iter().find(|(a, b)| parse(a, b).is_some())
                {
                    (options, last) = accepted;
                    used.borrow_mut().insert(flag.get_id().as_str());
                }
            }
            let request = parse(&options, &last).unwrap();
            prop_assert_eq!(Request::parse(request.to_args()), Ok(request));
            Ok(())
        });
        outcome.unwrap();
        let unused =
            flags.iter().filter(|flag| !used.borrow().contains(flag.get_id().as_str()) && !start_has(flag));
        assert_eq!(
            unused.map(|flag| flag.to_string()).collect::<Vec<_>>(),
            [""; 0],
            "{}",
            command.get_name()
        );
    }
}

/// These come with a start, and cannot be given twice.
fn start_has(flag: &Arg) -> bool {
    ["cards", "rules", "install", "shell"].contains(&flag.get_id().as_str())
}

#[test]
fn every_command_that_starts_ranks_says_how_many() {
    for (line, count) in [
        ("train -n 16", RankCount::Total(16)),
        ("run --nproc_per_node 4 train.py -n 9", RankCount::PerNode(4)),
        ("run train.py -n 9", RankCount::Unstated),
        ("check -n 2 --cards 8", RankCount::Total(2)),
        ("validate -n 16", RankCount::Total(16)),
        ("bench --graphs --cards 16,1", RankCount::Total(16)),
        ("bench --cards 1,16 --submit", RankCount::Unstated),
        ("compare", RankCount::Total(1)),
    ] {
        assert_eq!(Request::parse(shlex::split(line).unwrap()).unwrap().rank_count(), count, "{line}");
    }
}
