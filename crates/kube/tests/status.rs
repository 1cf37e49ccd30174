//! What a job's objects mean. The cluster tests check the most common cases against a real cluster's messages.
#![cfg(test)]

use hpurun_kube::status::{Snapshot, State, Status, Target};
use serde_json::{Value, json};

fn metadata(name: &str, owner: Option<(&str, &str)>) -> Value {
    let owners =
        owner.map(|(kind, name)| json!([{"apiVersion": "v1", "kind": kind, "name": name, "uid": name}]));
    json!({"name": name, "uid": name, "ownerReferences": owners})
}

fn pod(name: &str, owner: Option<(&str, &str)>, status: Value) -> Value {
    json!({"metadata": metadata(name, owner), "spec": {"containers": [{"name": "main"}]}, "status": status})
}

fn container(phase: &str, state: Value) -> Value {
    json!({"phase": phase, "containerStatuses": [{"name": "main", "state": state}]})
}

fn running() -> Value {
    container("Running", json!({"running": {}}))
}

fn unscheduled(message: &str) -> Value {
    json!({"phase": "Pending", "conditions": [{"type": "PodScheduled", "status": "False", "message": message}]})
}

fn jobs(objects: Value) -> Vec<Status> {
    serde_json::from_value::<Snapshot>(objects).unwrap().jobs()
}

fn state_and_reason(job: &Status) -> (State, &str) {
    (job.state, job.why.as_ref().map_or("", |why| why.reason))
}

/// An MPIJob that wants two workers, with a launcher in the given state.
fn mpi_job(launcher: Value, conditions: Value, workers: &[Value], events: Value) -> Status {
    let template =
        json!({"spec": {"containers": [{"name": "main", "resources": {"limits": {"habana.ai/gaudi": 8}}}]}});
    let mut pods = vec![pod("m-launcher-x", Some(("Job", "m-launcher")), launcher)];
    pods.extend(
        (0..).zip(workers).map(|(i, it)| pod(&format!("m-worker-{i}"), Some(("MPIJob", "m")), it.clone())),
    );
    let spec = json!({"mpiReplicaSpecs": {"Worker": {"replicas": 2, "template": template}}});
    let [job] = &jobs(json!({
        "mpijobs": [{"metadata": metadata("m", None), "spec": spec, "status": {"conditions": conditions}}],
        "jobs": [{"metadata": metadata("m-launcher", Some(("MPIJob", "m")))}],
        "pods": pods,
        "events": events,
    }))[..] else {
        panic!("an MPIJob and its parts are one job")
    };
    job.clone()
}

#[test]
fn a_pod_is_explained() {
    let busy = "0/80 nodes are available: 2 Insufficient cpu, 36 node(s) had untolerated taint {a: b}";
    let ended =
        |reason, code| container("Failed", json!({"terminated": {"reason": reason, "exitCode": code}}));
    let waiting = |reason| container("Pending", json!({"waiting": {"reason": reason}}));
    for (status, expected, code) in [
        (
            unscheduled(&format!("{busy}, 42 Insufficient habana.ai/gaudi.")),
            (State::Pending, "no-free-cards"),
            None,
        ),
        (
            unscheduled("1 Insufficient nvidia.com/gpu. preemption: none"),
            (State::Pending, "no-free-cards"),
            None,
        ),
        (
            unscheduled("0/1 nodes are available: 1 Insufficient hugepages-2Mi."),
            (State::Pending, "no-huge-pages"),
            None,
        ),
        (unscheduled(busy), (State::Pending, "no-room"), None),
        (
            unscheduled("3 node(s) didn't match Pod's node affinity/selector."),
            (State::Pending, "no-matching-node"),
            None,
        ),
        (waiting("ImagePullBackOff"), (State::Pending, "image-pull"), None),
        (waiting("ContainerCreating"), (State::Pending, "starting"), None),
        (running(), (State::Running, ""), None),
        (json!({"phase": "Succeeded"}), (State::Succeeded, ""), Some(0)),
        (ended("OOMKilled", 137), (State::Failed, "out-of-memory"), Some(137)),
        (ended("Error", 3), (State::Failed, "exit-code"), Some(3)),
        (json!({"phase": "Failed", "reason": "DeadlineExceeded"}), (State::Failed, "deadline"), Some(1)),
        (json!({"phase": "Failed", "reason": "Evicted"}), (State::Failed, "evicted"), Some(1)),
    ] {
        let job = &jobs(json!({"pods": [pod("p", None, status.clone())]}))[0];
        assert_eq!((state_and_reason(job), job.exit_code), (expected, code), "{status}");
    }
}

#[test]
fn an_mpijob_is_pending_while_its_launcher_waits_for_a_worker() {
    let both = mpi_job(running(), json!(null), &[running(), running()], json!([]));
    assert_eq!((state_and_reason(&both), both.cards), ((State::Running, ""), 16));

    let unplaced = [running(), unscheduled("1 Insufficient habana.ai/gaudi.")];
    assert_eq!(
        state_and_reason(&mpi_job(running(), json!([]), &unplaced, json!([]))),
        (State::Pending, "no-free-cards")
    );

    let rejection = json!([{"metadata": {}, "involvedObject": {"uid": "m"}, "type": "Warning", "message": "exceeded quota: q"}]);
    assert_eq!(
        state_and_reason(&mpi_job(running(), json!([]), &[running()], rejection)),
        (State::Pending, "quota")
    );
}

#[test]
fn a_lost_worker_is_reported_instead_of_the_launcher() {
    let launcher = container("Failed", json!({"terminated": {"exitCode": 1}}));
    let workers = [running(), json!({"phase": "Failed", "reason": "Evicted"})];
    let job = mpi_job(launcher, json!([{"type": "Failed", "status": "True"}]), &workers, json!([]));
    assert_eq!(state_and_reason(&job), (State::Failed, "evicted"));
}

#[test]
fn a_job_that_still_holds_cards_has_not_ended() {
    let evicted = json!({"phase": "Failed", "reason": "Evicted"});
    let condition = json!([{"type": "Failed", "status": "True", "reason": "MPIJobEvicted"}]);
    for conditions in [condition.clone(), json!([])] {
        let job = mpi_job(running(), conditions, &[running(), evicted.clone()], json!([]));
        assert_eq!(state_and_reason(&job), (State::Pending, "worker-lost"));
    }
    let job = mpi_job(running(), condition, &[json!({"phase": "Succeeded"}), evicted], json!([]));
    assert_eq!(state_and_reason(&job), (State::Failed, "evicted"));
}

#[test]
fn cards_are_counted_by_generation() {
    let node = |name: &str, memory: &str, usable: &str, spec: Value| {
        let ready = json!([{"type": "Ready", "status": "True"}]);
        let amounts = json!({"habana.ai/gaudi": usable, "memory": memory});
        let status =
            json!({"capacity": {"habana.ai/gaudi": "8"}, "allocatable": amounts, "conditions": ready});
        json!({"metadata": {"name": name}, "spec": spec, "status": status})
    };
    let nodes: Vec<_> = serde_json::from_value(json!([
        node("a", "410Gi", "8", json!({})),
        node("b", "410Gi", "7", json!({})),
        node("c", "410Gi", "8", json!({"unschedulable": true})),
        node("d", "1900Gi", "8", json!({})),
        {"metadata": {"name": "cpu"}},
    ]))
    .unwrap();
    let container = json!({"name": "main", "resources": {"limits": {"habana.ai/gaudi": "2"}}});
    let pods = ["a", "a", "c"].map(|node| json!({"spec": {"nodeName": node, "containers": [container]}}));
    let pods: Vec<_> = serde_json::from_value(json!(pods)).unwrap();
    let count = |pods| {
        let generations = hpurun_kube::cards::count(&nodes, pods, &hpurun_job::Site::voyager());
        let figures =
            |it: hpurun_kube::cards::Generation| (it.generation, it.cards, it.used, it.free, it.free_nodes);
        generations.into_iter().map(figures).collect::<Vec<_>>()
    };
    let (first, second) = ("gaudi".to_owned(), "gaudi2".to_owned());
    assert_eq!(
        count(Some(&pods)),
        [(first.clone(), 24, Some(6), Some(11), Some(0)), (second, 8, Some(0), Some(8), Some(1))]
    );
    assert_eq!(count(None)[0], (first, 24, None, None, None));
}

#[test]
fn problems_are_found_in_any_container_of_a_pod() {
    let waiting = |reason| json!({"waiting": {"reason": reason}});
    let with_init = |phase, state| {
        let mut status = container(phase, waiting("PodInitializing"));
        status["initContainerStatuses"] = json!([{"name": "fetch", "state": state}]);
        status
    };
    let status_of = |status| jobs(json!({"pods": [pod("p", None, status)]})).remove(0);

    let pulling = status_of(with_init("Pending", waiting("ErrImagePull")));
    assert_eq!(state_and_reason(&pulling), (State::Pending, "image-pull"));
    let failed = status_of(with_init("Failed", json!({"terminated": {"exitCode": 128}})));
    assert_eq!((failed.exit_code, failed.pods[0].started), (Some(128), false));
    assert_eq!(failed.why.unwrap().fix, "kubectl logs p -c fetch");

    let mut crashing = container("Running", waiting("CrashLoopBackOff"));
    crashing["containerStatuses"][0]["lastState"] = json!({"terminated": {"exitCode": 3}});
    let crashing = status_of(crashing);
    assert_eq!(
        (state_and_reason(&crashing), crashing.pods[0].started),
        ((State::Pending, "restarting"), true)
    );
    assert!(crashing.why.unwrap().message.contains("exit code 3"));

    let mut gated = unscheduled("Scheduling is blocked due to non-empty scheduling gates");
    gated["conditions"][0]["reason"] = "SchedulingGated".into();
    assert_eq!(state_and_reason(&status_of(gated)), (State::Pending, "queued"));
}

#[test]
fn a_job_without_pods_is_explained() {
    for (policy, kind, reason, expected) in [
        ("Never", "Suspended", "JobSuspended", (State::Pending, "queued")),
        ("OnFailure", "Failed", "BackoffLimitExceeded", (State::Failed, "exit-code")),
        ("OnFailure", "Failed", "DeadlineExceeded", (State::Failed, "deadline")),
        ("Never", "Failed", "BackoffLimitExceeded", (State::Failed, "pod-removed")),
    ] {
        let job = json!({
            "metadata": metadata("j", None),
            "spec": {"template": {"spec": {"restartPolicy": policy, "containers": []}}},
            "status": {"conditions": [{"type": kind, "status": "True", "reason": reason}]},
        });
        assert_eq!(state_and_reason(&jobs(json!({"jobs": [job]}))[0]), expected);
    }
}

#[test]
fn a_failed_array_points_to_the_task_that_never_succeeded() {
    let copy = |(index, phase, code): (u32, &str, u8)| {
        let status = container(phase, json!({"terminated": {"exitCode": code}}));
        let mut pod = pod(&format!("a-{index}-{code}"), Some(("Job", "a")), status);
        pod["metadata"]["annotations"] =
            json!({"batch.kubernetes.io/job-completion-index": index.to_string()});
        pod
    };
    let job = json!({"metadata": metadata("a", None), "status": {"conditions": [{"type": "Failed", "status": "True"}]}});
    let pods = [(0, "Succeeded", 0), (1, "Failed", 4), (2, "Failed", 9), (2, "Succeeded", 0)].map(copy);
    let array = jobs(json!({"jobs": [job], "pods": pods})).remove(0);
    assert_eq!((array.exit_code, &*array.why.unwrap().fix), (Some(4), "hpurun logs a --index 1"));
}

#[test]
fn a_name_means_exactly_one_job() {
    let all = jobs(json!({
        "jobs": [{"metadata": metadata("a", None)}, {"metadata": metadata("ab", None)}],
        "pods": [pod("a", None, running()), pod("ab-x", Some(("Job", "ab")), running())],
    }));
    let pick = |text: &str| text.parse::<Target>().unwrap().among(all.clone());
    assert_eq!(pick("a").unwrap_err().fix.unwrap(), "write job/a or pod/a");
    assert_eq!(pick("job.batch/a").unwrap().kind.to_string(), "Job");
    assert!(pick("ab-x").unwrap_err().fix.unwrap().contains("part of ab"));
    for text in ["", "--all", "a b", "*", "service/a"] {
        assert!(text.parse::<Target>().is_err(), "{text}");
    }
}
