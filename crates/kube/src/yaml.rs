//! Writes an object as YAML for people: keys in reading order, small things on one line, and comments.

use hpurun_core::variables;
use serde::{Serialize, Serializer};
use serde_json::{Map, Value};
use serde_saphyr::{Commented, DoubleQuoted, FlowMap, FlowSeq};

/// Keys that lead or close a mapping, in this order. The rest stay between them as they are.
const FIRST: &[&str] = &[
    "apiVersion",
    "kind",
    "name",
    "namespace",
    "metadata",
    "image",
    "command",
    "args",
    "workingDir",
    "resources",
];
const LAST: &[&str] = &["containers", "volumeMounts", "volumes", "template", "mpiReplicaSpecs"];

pub(crate) fn in_reading_order(value: Value) -> Value {
    let place = |key: &str| match (FIRST.iter().position(|k| *k == key), LAST.iter().position(|k| *k == key))
    {
        (Some(index), _) => (0, index),
        (_, Some(index)) => (2, index),
        _ => (1, 0),
    };
    match value {
        Value::Array(items) => items.into_iter().map(in_reading_order).collect(),
        Value::Object(fields) => {
            let mut fields: Vec<_> = fields.into_iter().collect();
            fields.sort_by_key(|(key, _)| place(key));
            Value::Object(fields.into_iter().map(|(key, value)| (key, in_reading_order(value))).collect())
        }
        scalar => scalar,
    }
}

pub(crate) fn commented(object: &Value) -> Result<String, impl std::error::Error + use<>> {
    serde_saphyr::to_string(&Styled { key: "", value: object })
}

/// What a field means, given the mapping that holds it and that mapping's own key.
fn comment(parent: &str, fields: &Map<String, Value>, key: &str) -> Option<&'static str> {
    let name = fields.get("name").and_then(Value::as_str).unwrap_or_default();
    Some(match (parent, name, key) {
        ("limits", _, "cpu") => "requests default to the limits",
        ("limits", _, "hugepages-2Mi") => "the Gaudi software aborts without enough huge pages",
        ("limits", _, resource) if resource.contains('/') => "cards",
        ("spec", _, "activeDeadlineSeconds") => "the Pod is stopped this long after it is scheduled",
        ("runPolicy", _, "backoffLimit") => "how often a lost launcher is replaced",
        ("spec", _, "backoffLimit") if fields.contains_key("completions") => "failures of all tasks together",
        ("rules", _, "action") if fields.contains_key("onExitCodes") => "a usage error is not retried",
        ("rules", _, "action") => "a drain or a preemption does not use up a retry",
        ("Worker", _, "restartPolicy") => "the operator never replaces a worker that has failed",
        (_, _, "backoffLimit") => "retries after a failure",
        (_, _, "backoffLimitPerIndex") => "retries of each array task",
        (_, _, "completions") => "number of array tasks",
        (_, _, "parallelism") => "array tasks that run at the same time",
        (_, _, "ttlSecondsAfterFinished") => "the finished job is deleted after this; its run folder stays",
        (_, _, "terminationGracePeriodSeconds") => "time between SIGTERM and SIGKILL",
        (_, _, "cleanPodPolicy") => "frees the workers' cards when the job ends",
        (_, _, "slotsPerWorker") => "one rank for each card",
        ("Launcher", _, "replicas") => "has no cards; starts the ranks on the workers over ssh",
        ("Worker", _, "replicas") => "one for each node",
        ("env", variables::JOB_DIR, "name") => "the job's record, its log and a copy of its code",
        ("env", variables::RETRIES, "name") => "retries after a failure",
        ("env", variables::WAIT_FOR_WORKERS, "name") => {
            "the longest that cards wait for the job's other Pods"
        }
        ("env", "PYTHONNOUSERSITE", "name") => "a torch in ~/.local must not hide the image's",
        ("env", variables::CACHE, "name") => "downloads outlast the Pod",
        ("env", variables::OUT, "name") => "logs, checkpoints and result.json",
        ("env", variables::RESUME, "name") => "a retry resumes in the same run folder",
        ("env", variables::GRACE, "name") => "time to save a checkpoint when stopped",
        ("env", variables::TIME_LIMIT, "name") => "the time limit",
        ("env", variables::DEVICE, "name") => "fail instead of falling back to the CPU",
        ("env", variables::DEFAULT_MODE, "name") => "one mode on every generation of card, as rehearsed",
        ("volumes", "scratch", "name") => "the node's local disk; deleted with the Pod",
        ("volumes", "shm", "name") => "data loaders need more than the default 64 MiB",
        _ => return None,
    })
}

/// A value under its key. An item of a list has the list's key.
struct Styled<'a> {
    key: &'a str,
    value: &'a Value,
}

impl Serialize for Styled<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { key, value } = *self;
        match value {
            Value::String(text) if !is_plain(text) => DoubleQuoted(text).serialize(serializer),
            Value::Array(items) => {
                let styled: Vec<_> = items.iter().map(|value| Styled { key, value }).collect();
                match items.iter().all(|item| item.is_string() || item.is_number()) {
                    true => FlowSeq(styled).serialize(serializer),
                    false => styled.serialize(serializer),
                }
            }
            Value::Object(fields) => match key {
                "volumeMounts" | "hostPath" | "emptyDir" | "persistentVolumeClaim" | "valueFrom" => {
                    FlowMap(Fields { key, fields }).serialize(serializer)
                }
                _ => Fields { key, fields }.serialize(serializer),
            },
            other => other.serialize(serializer),
        }
    }
}

struct Fields<'a> {
    key: &'a str,
    fields: &'a Map<String, Value>,
}

impl Serialize for Fields<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeMap;
        let mut map = serializer.serialize_map(Some(self.fields.len()))?;
        for (key, value) in self.fields {
            let styled = Styled { key, value };
            match comment(self.key, self.fields, key) {
                Some(comment) => map.serialize_entry(key, &Commented(styled, comment.into()))?,
                None => map.serialize_entry(key, &styled)?,
            }
        }
        map.end()
    }
}

/// Whether to leave the quoting to the library. All else is double-quoted, which all YAML parsers read the same way.
fn is_plain(text: &str) -> bool {
    let word = text.trim_start_matches('-').starts_with(|c: char| c.is_ascii_alphabetic() || c == '/');
    let amount = text.starts_with(|c: char| c.is_ascii_digit()) && text.ends_with(['i', 'm', 's', 'G', 'M']);
    (word || amount)
        && text.len() < 80
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-_.".contains(&byte))
}
