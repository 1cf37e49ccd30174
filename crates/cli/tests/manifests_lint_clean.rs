//! The generator and the linter hold each other to account.
#![cfg(test)]

use std::time::Duration;

use hpurun_job::site::RunAs;
use hpurun_job::{Array, Job, Script, Site, Task, name_from};
use hpurun_kube::Manifest;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

const TEXT: &str = r#"[^\x00]{0,12}|[-$(){}#:;&|'" \n\\a-z]{0,12}"#;

fn site() -> impl Strategy<Value = Site> {
    let profiles = vec!["extends = 'voyager'", include_str!("../../../manifests/sites/nvidia.toml")];
    (select(profiles), any::<[bool; 2]>()).prop_map(|(profile, [has_hpurun, unprivileged])| {
        let mut site = Site::parse(profile, "profile").unwrap().for_user("ada");
        site.image.has_hpurun = has_hpurun;
        site.run_as = unprivileged.then_some(RunAs { uid: 1000, gid: 1000 });
        site
    })
}

fn task(cards: u32) -> impl Strategy<Value = Task> {
    let command = move |name: &str, rest: Vec<String>| {
        let ranks = if cards > 0 { vec!["-n".into(), cards.to_string()] } else { vec![] };
        Task::Hpurun([vec![name.into()], ranks, rest].concat())
    };
    prop_oneof![
        prop::collection::vec(TEXT, 0..4)
            .prop_map(move |args| command("run", [vec!["train.py".into()], args].concat())),
        Just(command("train", vec![])),
        Just(command("check", vec![])),
        Just(Task::Script(Script { path: "job.sh".into(), text: String::new() })),
        Just(Task::Shell),
        Just(Task::Install { source: "/home/ada/hpurun".into(), pinned: None }),
    ]
}

prop_compose! {
    fn job_at_site()(cards in select(vec![0, 0, 1, 2, 4, 8, 16, 32, 336]))(
        cards in Just(cards),
        task in task(cards),
        site in site(),
        name in "[a-z0-9 ]{0,70}",
        value in TEXT,
        form in 0..6,
        (minutes, retries) in (1..3000u64, 0..4u32),
    ) -> (Job, Site) {
        let job = Job {
            pod: form == 0,
            array: (form == 1).then_some(Array { size: 12, parallelism: 2 }),
            time: Duration::from_secs(60 * minutes),
            retries,
            env: [("NOTE".into(), value)].into(),
            secrets: vec!["keys".parse().unwrap(), "TOKEN=keys/token".parse().unwrap()],
            avoid_nodes: vec!["vgr-1".into()],
            ..Job::new(name_from(&name), task, cards, &site)
        };
        (job, site)
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() })]

    #[test]
    fn whatever_is_generated_has_no_findings((job, site) in job_at_site()) {
        let manifest = Manifest::new(&job, &site);
        prop_assume!(manifest.is_ok());
        let text = manifest.unwrap().to_yaml().unwrap();
        let findings = hpurun_lint::lint("job.yaml", &text, &site).unwrap();
        prop_assert!(findings.is_empty(), "{findings:#?}\n{text}");
    }
}
