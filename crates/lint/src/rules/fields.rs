//! Field names, types and values, checked against the Kubernetes API's own types.
//!
//! The tree is fed to k8s-openapi's `Deserialize`, which says at each step what it expects. A mismatch is
//! reported and replaced by an empty value, so that one pass finds them all.

use std::cell::RefCell;
use std::collections::BTreeMap;

use hpurun_job::parse_quantity;
use k8s_openapi::api::batch::v1::JobSpec;
use k8s_openapi::api::core::v1::{PodSpec, PodTemplateSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde::de::value::{Error, MapDeserializer, SeqDeserializer};
use serde::de::{Deserializer, IgnoredAny, IntoDeserializer, Visitor};

use crate::report::{Report, nearest, rules};
use crate::workload::{Kind, Workload};
use crate::yaml::{Meaning, Node, Value};

rules! {
    UNKNOWN: Error "unknown-field" "A field is misspelled, or indented under the wrong parent";
    MISSING: Error "missing-field" "A required field is missing";
    TYPE: Error "wrong-type" "A value has the wrong type, such as a number where a string is needed";
    VALUE: Error "bad-value" "A value is not one of the field's choices, or a count is negative";
    QUANTITY: Error "bad-quantity" "An amount such as `32GB` is not a Kubernetes quantity, or has the wrong unit";
}

const REQUIRED: [(&str, &[&str]); 12] = [
    ("Object", &["metadata", "spec"]),
    ("JobSpec", &["template"]),
    ("MPIJobSpec", &["mpiReplicaSpecs"]),
    ("ReplicaSpec", &["template"]),
    ("PodTemplateSpec", &["spec"]),
    ("PodSpec", &["containers"]),
    ("Container", &["name", "image"]),
    ("EnvVar", &["name"]),
    ("Volume", &["name"]),
    ("VolumeMount", &["name", "mountPath"]),
    ("HostPathVolumeSource", &["path"]),
    ("PersistentVolumeClaimVolumeSource", &["claimName"]),
];

const CHOICES: [(&str, &str, &[&str]); 8] = [
    ("PodSpec", "restartPolicy", &["Never", "OnFailure", "Always"]),
    ("ReplicaSpec", "restartPolicy", &["Never", "OnFailure"]),
    ("Container", "imagePullPolicy", &["Always", "IfNotPresent", "Never"]),
    ("JobSpec", "completionMode", &["NonIndexed", "Indexed"]),
    ("RunPolicy", "cleanPodPolicy", &["Running", "All", "None"]),
    ("MPIJobSpec", "mpiImplementation", &["OpenMPI", "Intel", "MPICH"]),
    ("MPIJobSpec", "launcherCreationPolicy", &["AtStartup", "WaitForWorkersReady"]),
    (
        "HostPathVolumeSource",
        "type",
        &["Directory", "DirectoryOrCreate", "File", "FileOrCreate", "Socket", "CharDevice", "BlockDevice"],
    ),
];

const COUNTS: [&str; 7] = [
    "replicas",
    "slotsPerWorker",
    "backoffLimit",
    "activeDeadlineSeconds",
    "ttlSecondsAfterFinished",
    "completions",
    "parallelism",
];

/// The types that k8s-openapi lacks, as of MPI Operator 0.8. Only their shape is used.
#[expect(dead_code)]
mod shape {
    use super::*;

    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    pub struct Object<Spec> {
        api_version: Option<IgnoredAny>,
        kind: Option<IgnoredAny>,
        metadata: Option<ObjectMeta>,
        spec: Option<Spec>,
        status: Option<IgnoredAny>,
    }

    #[derive(Deserialize)]
    #[serde(rename = "MPIJobSpec", rename_all = "camelCase")]
    pub struct MpiJobSpec {
        launcher_creation_policy: Option<String>,
        mpi_implementation: Option<String>,
        mpi_replica_specs: Option<BTreeMap<String, ReplicaSpec>>,
        run_launcher_as_worker: Option<bool>,
        run_policy: Option<RunPolicy>,
        slots_per_worker: Option<i32>,
        ssh_auth_mount_path: Option<String>,
    }

    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct ReplicaSpec {
        replicas: Option<i32>,
        restart_policy: Option<String>,
        template: Option<PodTemplateSpec>,
    }

    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct RunPolicy {
        active_deadline_seconds: Option<i64>,
        backoff_limit: Option<i32>,
        clean_pod_policy: Option<String>,
        managed_by: Option<String>,
        scheduling_policy: Option<IgnoredAny>,
        suspend: Option<bool>,
        ttl_seconds_after_finished: Option<i32>,
    }
}

pub fn check(workload: &Workload, report: &mut Report) {
    let report = RefCell::new(report);
    let root = Field { key: workload.root.text_at("kind"), node: workload.root, report: &report };
    let outcome = match workload.kind {
        Kind::Pod => shape::Object::<PodSpec>::deserialize(root).map(drop),
        Kind::Job => shape::Object::<JobSpec>::deserialize(root).map(drop),
        Kind::MpiJob => shape::Object::<shape::MpiJobSpec>::deserialize(root).map(drop),
    };
    if let Err(error) = outcome {
        root.add(TYPE, format!("a value cannot be read: {error}"), "`kubectl explain` describes each field");
    }
}

#[derive(Clone, Copy)]
struct Field<'a, 'r, 'f> {
    key: &'a str,
    node: &'a Node,
    report: &'a RefCell<&'r mut Report<'f>>,
}

impl<'a> Field<'a, '_, '_> {
    fn add(self, rule: &crate::Rule, message: String, fix: impl Into<String>) {
        self.report.borrow_mut().add(rule, self.node.line, message, fix);
    }

    fn entries(self) -> impl Iterator<Item = (&'a str, Self)> {
        self.node.entries().iter().map(move |(key, node)| (key.as_str(), Self { key, node, ..self }))
    }

    fn meaning(self) -> Option<Meaning> {
        self.node.scalar().map(|scalar| scalar.meaning)
    }

    fn expect(self, matches: bool, wanted: &str, fix: &str) {
        let found = match (&*self.node.value, self.meaning()) {
            _ if matches => return,
            (Value::Null, _) => return,
            (Value::List(_), _) => "a list".into(),
            (Value::Map(_), _) => "`key: value` pairs".into(),
            (_, Some(Meaning::Bool)) => format!("`{}`, which YAML reads as true or false", self.node.text()),
            (_, Some(Meaning::Number(_))) => format!("the number {}", self.node.text()),
            _ => "a string".to_owned(),
        };
        self.add(TYPE, format!("`{}` must be {wanted}, but is {found}", self.key), fix);
    }

    fn expect_map(self) {
        let fix = "indent `key: value` lines under it, with no `-` before them";
        self.expect(matches!(*self.node.value, Value::Map(_)), "`key: value` pairs", fix);
    }

    fn check_quantity(self) {
        let (key, text) = (self.key, self.node.text());
        let bytes = key != "cpu" && key != "divisor" && !key.contains('/');
        let digits = text.trim_end_matches(|c: char| !c.is_ascii_digit());
        let problem = match parse_quantity(text) {
            None => "is not a quantity",
            Some(amount) if amount < 0.0 => "is negative",
            Some(_) if bytes && text.ends_with('m') && is_unit_typo(text) => "means thousandths of a byte",
            Some(amount) if key == "memory" && amount > 0.0 && amount < 1e6 => {
                "is in bytes, which is too little to start a container"
            }
            Some(_) => return,
        };
        let fix: String = match text[digits.len()..].trim().to_uppercase().chars().next() {
            Some(unit @ ('K' | 'M' | 'G' | 'T')) if bytes => format!("write {digits}{unit}i"),
            _ if bytes => "write a number with a unit, such as 32Gi or 95000Mi".into(),
            _ => "write a plain number".into(),
        };
        self.add(QUANTITY, format!("`{key}: {text}` {problem}"), fix);
    }

    fn check_struct(self, name: &str, fields: &[&str]) {
        self.expect_map();
        let mut suggested = Vec::new();
        let owner = name.strip_suffix("Spec").map(|kind| format!(" of a {kind}")).unwrap_or_default();
        for (key, field) in self.entries() {
            if !fields.contains(&key) {
                let meant = nearest(key, fields.iter().copied());
                suggested.extend(meant);
                let fix = match meant {
                    Some(meant) => format!("write `{meant}`"),
                    None => format!(
                        "check its indentation and spelling; the fields here are {}",
                        fields.join(", ")
                    ),
                };
                field.add(UNKNOWN, format!("`{}`{} has no field `{key}`", self.key, owner), fix);
            }
            let value = field.node.text();
            if let Some((_, _, choices)) =
                CHOICES.iter().find(|(owner, field, _)| (*owner, *field) == (name, key))
                && !value.is_empty()
                && !choices.contains(&value)
            {
                let fix = format!("write one of {}", choices.join(", "));
                field.add(VALUE, format!("`{key}` has the invalid value `{value}`"), fix);
            }
        }
        let required =
            REQUIRED.iter().filter(|(owner, _)| *owner == name).flat_map(|(_, required)| *required);
        for key in
            required.filter(|key| matches!(*self.node.value, Value::Map(_)) && !suggested.contains(key))
        {
            let empty = |node: &Node| match &*node.value {
                Value::List(items) => items.is_empty(),
                Value::Scalar(scalar) => scalar.text.is_empty(),
                _ => false,
            };
            if self.node.get(key).is_none_or(empty) {
                let fix = format!("add `{key}`, or check its indentation");
                self.add(MISSING, format!("`{}` is missing the required field `{key}`", self.key), fix);
            }
        }
    }
}

/// Kubernetes itself prints `1.2Gi` as `1288490188800m`, so only small amounts are typos for `Mi`.
fn is_unit_typo(text: &str) -> bool {
    parse_quantity(text).is_some_and(|bytes| bytes < 1e4)
}

impl<'de> IntoDeserializer<'de, Error> for Field<'_, '_, '_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for Field<'_, '_, '_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match &*self.node.value {
            Value::Map(_) => self.deserialize_map(visitor),
            Value::List(_) => self.deserialize_seq(visitor),
            _ => visitor.visit_str(self.node.text()),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if matches!(*self.node.value, Value::Null) { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.expect(self.meaning() == Some(Meaning::Text), "a string", "put the whole value in quotes");
        visitor.visit_str(self.node.text())
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let is_bool = self.meaning() == Some(Meaning::Bool);
        self.expect(is_bool, "true or false", "write true or false, without quotes");
        visitor.visit_bool(false)
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let whole = matches!(self.meaning(), Some(Meaning::Number(number)) if number.fract() == 0.0);
        self.expect(whole, "a whole number", "write digits only, without quotes or a unit");
        if whole && COUNTS.contains(&self.key) && self.node.text().starts_with('-') {
            let fix = "write a count, or remove the field";
            self.add(VALUE, format!("`{}` cannot be negative", self.key), fix);
        }
        visitor.visit_i64(0)
    }

    fn deserialize_i32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_i64(visitor)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let fix = "start each item with `- `, or write the items as [first, second]";
        self.expect(matches!(*self.node.value, Value::List(_)), "a list", fix);
        visitor.visit_seq(SeqDeserializer::new(self.node.items().iter().map(|node| Self { node, ..self })))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.expect_map();
        visitor.visit_map(MapDeserializer::new(self.entries()))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.check_struct(name, fields);
        visitor.visit_map(MapDeserializer::new(self.entries()))
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        if name != "Quantity" {
            return visitor.visit_newtype_struct(self);
        }
        match *self.node.value {
            Value::Scalar(_) => self.check_quantity(),
            _ => self.expect(false, "a quantity", "write a number, or one with a unit such as 32Gi"),
        }
        visitor.visit_str("0")
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        i8 i16 u8 u16 u32 u64 f32 f64 char str bytes byte_buf unit unit_struct tuple tuple_struct enum identifier
    }
}
