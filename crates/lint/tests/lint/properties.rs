use std::process::Command;

use hpurun_job::{Job, Script, Site, Task};
use hpurun_kube::Manifest;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::{cases, findings, pod_running, rules};

/// Scripts in which `TRAIN` is reached exactly once.
fn script() -> impl Strategy<Value = String> {
    let forms = vec![
        "{ _; }",
        "( _ )",
        "{ _; }; echo over",
        "{ _; } && echo good",
        "{ _; } || echo bad",
        "{ _; } || exit 3",
        "true && { _; } 2>&1 | cat",
        "if true; then _; fi",
        "for i in 1; do _; done",
        "f@() { _; }; f@",
        "g@() { _; return; }; g@ | cat",
        "{ _; }; exit $?",
        "{ _; }; exit 0",
        "{ _; } & wait",
        "{ _; } & wait $!",
        "{ _; }; c=$?; echo over; exit $c",
    ];
    let options = select(vec!["", "set -e; ", "set -o pipefail; ", "set -eo pipefail; "]);
    (options, prop::collection::vec(select(forms), 0..4)).prop_map(|(options, forms)| {
        options.to_owned()
            + &forms.iter().fold("TRAIN".to_owned(), |inner, form| {
                form.replace('@', &inner.len().to_string()).replace('_', &inner)
            })
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn bash_confirms_each_lost_exit_status(script in script()) {
        if rules(&pod_running(&script.replace("TRAIN", "python3 train.py"))).contains(&"lost-exit-status".into()) {
            let run = Command::new("bash").args(["-c", &script.replace("TRAIN", "false")]).output()?;
            prop_assert!(run.status.success());
        }
    }

    #[test]
    fn generated_manifests_are_clean(
        cards in select(vec![0, 1, 2, 4, 8, 16, 64]),
        kind in 0..4,
        pod: bool,
        words in prop::collection::vec("[ -~\n]{0,10}", 0..3),
    ) {
        let site = Site::voyager().for_user("ada");
        let start = |command: &[&str]| {
            let ranks = ["-n".into(), cards.max(1).to_string()];
            Task::Hpurun([&[command[0].into()], &ranks[..], &Vec::from_iter(command[1..].iter().map(|word| word.to_string())), &words].concat())
        };
        let task = match kind {
            0 => start(&["train"]),
            1 => start(&["run", "train.py"]),
            2 if cards <= 8 => Task::Shell,
            _ => Task::Script(Script { path: "/home/ada/train.sh".into(), text: String::new() }),
        };
        let job = Job { pod: pod && cards <= 8, ..Job::new("digits", task, cards, &site) };
        let text = Manifest::new(&job, &site)?.to_yaml()?;
        prop_assert_eq!(findings(&text), [], "{}", text);
    }

    #[test]
    fn damaged_manifests_get_findings_within_the_file(case: Index, place: Index, cut in 0..30_usize, inserted in "[-:#&*\\\\'\"$({\\[é 0-9\n]{0,4}") {
        let cases = cases::all();
        let mut text = case.get(&cases).0.clone();
        let start = place.index(text.len());
        text.replace_range(start..(start + cut).min(text.len()), &inserted);
        for finding in findings(&text) {
            prop_assert!(finding.line.is_some_and(|line| (1..=text.lines().count() + 1).contains(&line)), "{}", finding);
        }
    }
}
