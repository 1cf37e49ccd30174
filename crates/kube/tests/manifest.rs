//! From a job to its object.
#![cfg(test)]

use hpurun_core::Error;
use hpurun_core::parse_duration;
use hpurun_job::{Array, Bytes, Cpus, Job, Site, Task, name_from};
use hpurun_kube::{Kind, Manifest};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

fn voyager() -> Site {
    Site::voyager().for_user("ada")
}

fn job(cards: u32) -> Job {
    Job::new("digits", Task::Hpurun(vec!["train".into()]), cards, &voyager())
}

fn object(job: &Job) -> Value {
    Manifest::new(job, &voyager()).unwrap().object
}

fn rejection(job: &Job) -> Error {
    let error = Manifest::new(job, &voyager()).unwrap_err();
    assert_eq!(error.exit_code(), 2);
    error
}

fn container(holder: &Value) -> &Value {
    &holder["template"]["spec"]["containers"][0]
}

fn variable<'a>(container: &'a Value, name: &str) -> &'a Value {
    container["env"].as_array().unwrap().iter().find(|variable| variable["name"] == name).unwrap()
}

#[test]
fn cpus_and_memory_follow_the_cards_but_huge_pages_do_not() {
    let limits = |cards| container(&object(&job(cards))["spec"])["resources"]["limits"].clone();
    let expected = |cards, cpu, memory| json!({"habana.ai/gaudi": cards, "cpu": cpu, "memory": memory, "hugepages-2Mi": "95000Mi"});
    assert_eq!(limits(1), expected("1", "11", "51Gi"));
    assert_eq!(limits(8), expected("8", "95", "409Gi"));
    assert_eq!(limits(0), json!({"cpu": "8", "memory": "32Gi"}));
}

#[test]
fn whole_nodes_make_an_mpijob_that_the_oldest_operator_knows() {
    let spec = &object(&job(24))["spec"];
    let fields: Vec<_> = spec.as_object().unwrap().keys().collect();
    assert_eq!(fields, ["slotsPerWorker", "runPolicy", "mpiReplicaSpecs"]);
    let roles = &spec["mpiReplicaSpecs"];
    assert_eq!((&spec["slotsPerWorker"], &roles["Worker"]["replicas"]), (&json!(8), &json!(3)));
    assert_eq!(container(&roles["Worker"])["args"], json!(["worker"]));
    assert_eq!(container(&roles["Launcher"])["resources"]["limits"], json!({"cpu": "2", "memory": "4Gi"}));
}

#[test]
fn unsupported_card_counts_suggest_the_nearest_valid_ones() {
    let fix = |cards| rejection(&job(cards)).fix.unwrap();
    assert_eq!(fix(3), "--cards 2 or --cards 4");
    assert_eq!(fix(7), "--cards 4 or --cards 8");
    assert_eq!(fix(12), "--cards 8 or --cards 16");
    assert_eq!(fix(u32::MAX), "--cards 32768");
}

#[test]
fn derived_host_names_must_fit() {
    let named =
        |length, cards| Manifest::new(&Job { name: "a".repeat(length), ..job(cards) }, &voyager()).is_ok();
    assert!(named(63, 8) && !named(64, 8));
    assert!(named(54, 80) && !named(55, 80));
    assert!(named(53, 88) && !named(54, 88));
    assert_eq!(rejection(&Job { name: "My_Run.2".into(), ..job(1) }).fix.unwrap(), "--name my-run-2");
}

#[test]
fn jobs_that_could_never_start_are_refused() {
    let array = Some(Array { size: 4, parallelism: 2 });
    for (job, cause) in [
        (Job { cpus: Some(Cpus::whole(96)), ..job(8) }, "have only 95"),
        (Job { memory: Some(Bytes::gib(512)), ..job(1) }, "have only 409Gi"),
        (Job { pod: true, ..job(16) }, "one node"),
        (Job { array, ..job(16) }, "multi-node"),
        (Job { time: std::time::Duration::ZERO, ..job(1) }, "zero"),
        (Job { env: [("A B".into(), String::new())].into(), ..job(1) }, "variable"),
        (Job { secrets: vec!["TOKEN=My_Secret/key".parse().unwrap()], ..job(1) }, "Secret"),
        (
            Job { task: Task::Install { source: "/opt/hpurun".into(), pinned: None }, ..job(0) },
            "not on a volume",
        ),
    ] {
        let message = rejection(&job).message;
        assert!(message.contains(cause), "{message}");
    }
    let error = Manifest::new(&job(1), &Site::voyager().for_user("Ada_L")).unwrap_err();
    assert!(error.message.contains("namespace"));
}

#[test]
fn the_pod_has_a_longer_grace_period_than_hpurun() {
    let spec = &object(&Job { grace: parse_duration("2m").unwrap(), ..job(1) })["spec"];
    assert_eq!(variable(container(spec), "HPURUN_GRACE")["value"], "120s");
    assert_eq!(spec["template"]["spec"]["terminationGracePeriodSeconds"], 125);
}

#[test]
fn hpurun_is_told_the_time_limit_that_the_cluster_enforces() {
    let spec = |cards| object(&Job { time: parse_duration("90m").unwrap(), ..job(cards) })["spec"].take();
    let (job, mpi_job) = (spec(1), spec(16));
    assert_eq!(job["template"]["spec"]["activeDeadlineSeconds"], 5400);
    // The operator's own deadline would count the queue. A worker's has the pull, one wait and the grace period too.
    assert_eq!(mpi_job["runPolicy"].get("activeDeadlineSeconds"), None);
    let worker = &mpi_job["mpiReplicaSpecs"]["Worker"];
    assert_eq!(worker["template"]["spec"]["activeDeadlineSeconds"], 900 + 1800 + 5400 + 60);
    assert_eq!(variable(container(worker), "HPURUN_WAIT_FOR_WORKERS")["value"], "1800s");
    for spec in [&job, &mpi_job["mpiReplicaSpecs"]["Launcher"]] {
        assert_eq!(variable(container(spec), "HPURUN_TIME_LIMIT")["value"], "5400s");
    }
}

#[test]
fn each_task_of_an_array_has_its_own_run_folder() {
    let spec = &object(&Job { array: Some(Array { size: 4, parallelism: 9 }), ..job(1) })["spec"];
    assert_eq!((&spec["completions"], &spec["parallelism"]), (&json!(4), &json!(4)));
    let names: Vec<_> = container(spec)["env"].as_array().unwrap().iter().map(|it| &it["name"]).collect();
    assert_eq!(names[..3], ["JOB_UID", "JOB_COMPLETION_INDEX", "HPURUN_JOB_DIR"]);
    let folder = "/voyager/ceph/users/ada/hpurun-runs/digits-$(JOB_UID)/$(JOB_COMPLETION_INDEX)";
    assert_eq!(variable(container(spec), "HPURUN_JOB_DIR")["value"], folder);
}

#[test]
fn retries_are_bounded_and_the_header_gives_the_longest_time() {
    let header = |job: &Job| {
        Manifest::new(job, &voyager()).unwrap().to_yaml().unwrap().lines().nth(1).unwrap().to_owned()
    };
    let array = Job { array: Some(Array { size: 4, parallelism: 2 }), retries: 2, ..job(1) };
    assert_eq!(header(&array), "# Each task may make 3 attempts, and so run for 3h in all.");
    assert!(header(&Job { retries: 2, ..job(16) }).ends_with("holds its cards for at most 2h 46m."));

    let spec = &object(&array)["spec"];
    assert_eq!((&spec["backoffLimitPerIndex"], &spec["backoffLimit"]), (&json!(2), &json!(12)));
    let actions = spec["podFailurePolicy"]["rules"].as_array().unwrap().iter().map(|rule| &rule["action"]);
    assert_eq!(actions.collect::<Vec<_>>(), ["Ignore", "FailIndex"]);
    assert_eq!(object(&job(1))["spec"].get("podFailurePolicy"), None);
}

#[test]
fn a_quota_refuses_only_what_it_can_never_hold() {
    let shortage = |job: &Job, spec: Value, used: Value| {
        let quota = serde_json::from_value(
            json!({"metadata": {"name": "q"}, "spec": spec, "status": {"used": used}}),
        );
        hpurun_kube::quota::shortage(&[quota.unwrap()], &Manifest::new(job, &voyager()).unwrap())
    };
    let array = Job { array: Some(Array { size: 9, parallelism: 9 }), ..job(8) };
    let cards = "requests.habana.ai/gaudi";
    for (job, spec, fits) in [
        (job(16), json!({"hard": {cards: "8"}}), false),
        (job(16), json!({"hard": {cards: "16"}}), true),
        (array, json!({"hard": {cards: "8"}}), true),
        // The launcher counts too.
        (job(16), json!({"hard": {"limits.cpu": "191"}}), false),
        (job(16), json!({"hard": {"memory": "822Gi", "pods": "3"}}), true),
        (job(16), json!({"hard": {"count/pods": "2"}}), false),
        (job(16), json!({"hard": {"hugepages-2Mi": "100Gi"}}), false),
        (job(16), json!({"hard": {"cpu": "2"}, "scopes": ["NotTerminating"]}), true),
        (job(16), json!({"hard": {"cpu": "2"}, "scopes": ["Terminating"]}), false),
        (
            job(16),
            json!({"hard": {"cpu": "2"}, "scopeSelector": {"matchExpressions": [{"scopeName": "PriorityClass", "operator": "In", "values": ["high"]}]}}),
            true,
        ),
    ] {
        assert_eq!(shortage(&job, spec.clone(), json!({})).ok(), fits.then_some(None), "{spec}");
    }
    let waits = shortage(&job(16), json!({"hard": {cards: "16"}}), json!({cards: "1"})).unwrap();
    assert_eq!(waits.unwrap(), "it needs 16 of requests.habana.ai/gaudi, and 1 of 16 are in use");
}

#[test]
fn the_workers_get_the_ssh_port_that_the_launcher_gets() {
    let spec =
        object(&Job { env: [("HPURUN_SSH_PORT".into(), "2200".into())].into(), ..job(16) })["spec"].take();
    for role in ["Launcher", "Worker"] {
        assert_eq!(variable(container(&spec["mpiReplicaSpecs"][role]), "HPURUN_SSH_PORT")["value"], "2200");
    }
}

#[test]
fn a_shell_is_a_pod_that_expires() {
    let manifest = Manifest::new(&Job { task: Task::Shell, ..job(1) }, &voyager()).unwrap();
    assert_eq!(manifest.layout.kind, Kind::Pod);
    assert_eq!(manifest.object["spec"]["activeDeadlineSeconds"], 3600);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_text_survives_the_yaml(words in prop::collection::vec(r#"(?s).{0,12}|[-$(){}#:'" \n\\a0-9_.~]{0,8}"#, 1..5)) {
        let job = Job { env: [("TEXT".into(), words[0].clone())].into(), task: Task::Hpurun(words.clone()), ..job(1) };
        let manifest = Manifest::new(&job, &voyager()).unwrap();
        let read: Value = serde_saphyr::from_str(&manifest.to_yaml().unwrap()).unwrap();
        prop_assert_eq!(&read, &manifest.object);

        let as_the_kubelet_reads = |text: &Value| text.as_str().unwrap().replace("$$", "$");
        let args = container(&read["spec"])["args"].as_array().unwrap();
        prop_assert_eq!(&args.iter().map(as_the_kubelet_reads).collect::<Vec<_>>(), &words);
        prop_assert_eq!(&as_the_kubelet_reads(&variable(container(&read["spec"]), "TEXT")["value"]), &words[0]);
    }

    #[test]
    fn no_token_is_in_a_manifest(token in "[A-Z0-9$(\"]{0,3}Zq[A-Za-z0-9]{6,20}", before in "[a$ ]{0,3}", cards in prop::sample::select(&[1u32, 16][..])) {
        let token = format!("x{token}");
        let words = ["run", "a.py", "--hub-token", &token, &format!("{before}{token}$")].map(String::from).to_vec();
        let args = [vec![format!("--env=API_KEY={token}y"), "--".into()], words.clone()].concat();
        let submission = Some(hpurun_core::job_record::Submission { args, ..Default::default() });
        let env = [("API_KEY".into(), format!("{token}y"))].into();
        let manifest = Manifest::new(&Job { env, submission, task: Task::Hpurun(words.clone()), ..job(cards) }, &voyager()).unwrap();
        prop_assert!(!manifest.to_yaml().unwrap().contains("Zq"));

        let expand = |text: &str| manifest.private.iter().fold(text.to_owned(), |text, (name, value)| text.replace(&format!("$({name})"), value));
        let as_the_kubelet_reads = |arg: &Value| arg.as_str().unwrap().split("$$").map(expand).collect::<Vec<_>>().join("$");
        let args = manifest.pods()[0].0["containers"][0]["args"].as_array().unwrap();
        prop_assert_eq!(args.iter().map(as_the_kubelet_reads).collect::<Vec<_>>(), words);
    }

    #[test]
    fn a_name_made_from_any_text_fits_the_largest_job(text in "(?s).{0,90}") {
        let job = Job { name: name_from(&text), ..job(32768) };
        prop_assert!(Manifest::new(&job, &voyager()).is_ok());
    }
}
