//! Checks a job with the cluster, creates it, and deletes it.

use hpurun_core::{Error, Result};
use hpurun_job::{Job, Secret, Site};
use serde_json::{Value, json};

use crate::status::Status;
use crate::{Kind, Kubectl, Manifest, quota};

const DRY_RUN: &[&str] = &["create", "--dry-run=server", "-o", "json", "-f", "-"];
const CREATE: &[&str] = &["create", "-o", "json", "-f", "-"];
const FAILURE_POLICY: &str = "podFailurePolicy";

/// Asks the cluster whether it would accept and start the job, and creates nothing. A job that `replaces` another may
/// have its name.
pub fn dry_run(kubectl: &Kubectl, manifest: &mut Manifest, replaces: bool) -> Result<()> {
    dry_run_job(kubectl, manifest, replaces)?;
    quota::check(kubectl, manifest)?;
    let try_pod = |spec: &Value| {
        let metadata = json!({"generateName": "dry-run-"});
        let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
        pod["spec"]["restartPolicy"] = "Never".into();
        kubectl.try_run(DRY_RUN, &pod.to_string())
    };
    // A cluster accepts a Job whose Pods it will reject, and then keeps trying to create them.
    for (spec, count) in manifest.pods().into_iter().filter(|_| manifest.layout.kind != Kind::Pod) {
        let mut refusal = match try_pod(spec)? {
            Err(failure) if failure.contains("exceeded quota") => Some(failure),
            // Some sites let users create Jobs but not Pods.
            Err(failure) if failure.contains("cannot create resource") => None,
            answer => answer.map(|_| None)?,
        };
        // A refusal tells the limit even to a user who may not list quotas, so one Pod asks for all the cards.
        let cards = manifest.layout.cards * manifest.layout.pods;
        if count > 1 {
            let mut whole = spec.clone();
            let limits = whole["containers"][0]["resources"]["limits"].as_object_mut().into_iter().flatten();
            limits
                .filter(|(name, _)| crate::is_card(name))
                .for_each(|(_, it)| *it = cards.to_string().into());
            refusal = try_pod(&whole)?.err();
        }
        let limit = refusal.as_ref().and_then(|refusal| quota::card_limit(&refusal.0));
        if let Some((name, key, limit)) = limit.filter(|(_, _, limit)| *limit < cards) {
            return Err(quota::beyond(name, key, &cards.to_string(), &limit.to_string()));
        }
    }
    if let Some(secret) = manifest.secret() {
        kubectl.run(DRY_RUN, &secret.to_string()).map_err(|error| {
            let names = manifest.private.keys().cloned().collect::<Vec<_>>().join(", ");
            Error::failed(format!("cannot make a Secret for {names}: {error}"))
                .fix("ask the administrators to create one, and pass --secret")
        })?;
    }
    Ok(())
}

/// An old server refuses the fields that it does not know, or drops them without a word.
fn dry_run_job(kubectl: &Kubectl, manifest: &mut Manifest, replaces: bool) -> Result<()> {
    let mut object = manifest.object.clone();
    if replaces {
        object["metadata"]["name"] = Value::Null;
        object["metadata"]["generateName"] = "dry-run-".into();
    }
    let answer = kubectl.try_run(DRY_RUN, &object.to_string())?;
    let accepted = answer.as_ref().ok().and_then(|json| serde_json::from_slice::<Value>(json).ok());
    let is_unknown = |field: &str| {
        let was_refused = answer.as_ref().is_err_and(|failure| failure.contains(field));
        let was_dropped = accepted.as_ref().is_some_and(|accepted| accepted["spec"][field].is_null());
        !object["spec"][field].is_null() && (was_refused || was_dropped)
    };
    if is_unknown("backoffLimitPerIndex") {
        return Err(Error::failed("this cluster cannot count the retries of each task of an array")
            .fix("an array needs Kubernetes 1.29 or later; submit its tasks as separate jobs"));
    }
    if is_unknown(FAILURE_POLICY) {
        tracing::warn!("before Kubernetes 1.26, a drain or a usage error uses up a retry like any failure");
        manifest.object["spec"].as_object_mut().map(|spec| spec.shift_remove(FAILURE_POLICY));
        return dry_run_job(kubectl, manifest, replaces);
    }
    Ok(answer.map(drop)?)
}

/// A Pod whose Secret is missing waits for it, with its cards or with its workers'.
pub fn check_secrets(kubectl: &Kubectl, job: &Job, site: &Site) -> Result<()> {
    let for_image = site.image.pull_secret.clone().map(Secret::Whole);
    for secret in job.secrets.iter().chain(&for_image) {
        let (Secret::Whole(name) | Secret::Key { secret: name, .. }) = secret;
        // The template keeps the values out of this process.
        let keys = "--output=go-template={{range $key, $_ := .data}}{{$key}} {{end}}";
        let keys = match kubectl.try_run(&["get", "secret", name, keys], "")? {
            Err(failure) if failure.contains("(NotFound)") => {
                let create = kubectl.line(&["create", "secret", "generic", name, "--from-literal=KEY=VALUE"]);
                return Err(Error::usage(format!("there is no Secret called {name}")).fix(format!(
                    "check its name with `{}`, or run `{create}`",
                    kubectl.line(&["get", "secrets"])
                )));
            }
            Err(failure) if failure.contains("(Forbidden)") => {
                tracing::warn!("you may not read the Secret {name}, so hpurun cannot check that it exists");
                continue;
            }
            answer => String::from_utf8_lossy(&answer?).into_owned(),
        };
        if let Secret::Key { key, .. } = secret
            && !keys.split_whitespace().any(|known| known == key)
        {
            return Err(Error::usage(format!("the Secret {name} has no key {key}"))
                .fix(format!("its keys are: {}", keys.trim())));
        }
    }
    Ok(())
}

/// The Secret comes first, since a job without it would only hold cards. The job then becomes its owner, so that
/// Kubernetes deletes the two together.
pub fn create(kubectl: &Kubectl, manifest: &Manifest) -> Result<()> {
    let name = manifest.object["metadata"]["name"].as_str().unwrap_or_default();
    let secret = manifest.secret().map(|secret| kubectl.run(CREATE, &secret.to_string())).transpose()?;
    let remove = ["delete", "secret", &manifest.secret_name];
    let warn_of_secret = || {
        tracing::warn!(
            fix = format!("afterwards, run `{}`", kubectl.line(&remove)),
            "the job's Secret will outlast it"
        );
    };
    let created: Value = match kubectl.try_run(CREATE, &manifest.object.to_string())? {
        Ok(created) => serde_json::from_slice(&created).unwrap_or_default(),
        Err(failure) if failure.contains("Error from server") => {
            let _ = secret.map(|_| kubectl.run(&remove, ""));
            return Err(failure.into());
        }
        Err(failure) => {
            secret.inspect(|_| warn_of_secret());
            return Err(
                Error::from(failure).fix(format!("it may have been created: see `hpurun status {name}`"))
            );
        }
    };
    if secret.is_some() {
        let (version, kind, uid) = (&created["apiVersion"], &created["kind"], &created["metadata"]["uid"]);
        let owner = json!({"apiVersion": version, "kind": kind, "name": name, "uid": uid});
        let patch = format!("--patch={}", json!({"metadata": {"ownerReferences": [owner]}}));
        if kubectl.run(&["patch", "secret", &manifest.secret_name, "--type=merge", &patch], "").is_err() {
            warn_of_secret();
        }
    }
    Ok(())
}

/// One value of a Secret, if it is still there and the user may read it.
pub fn secret_value(kubectl: &Kubectl, secret: &str, key: &str) -> Option<String> {
    let template = format!("--output=go-template={{{{index .data \"{key}\" | base64decode}}}}");
    String::from_utf8(kubectl.run(&["get", "secret", secret, &template], "").ok()?).ok()
}

/// Removes one job. Its Pods get their grace period.
pub fn cancel(kubectl: &Kubectl, job: &Status) -> Result<()> {
    kubectl
        .run(&["delete", job.kind.resource(), &job.name, "--wait=false", "--ignore-not-found"], "")
        .map(drop)
}

/// The operator applies `--keep` only to an MPIJob's launcher, so hpurun removes the rest. Returns the other jobs.
pub fn remove_expired(kubectl: &Kubectl, mut jobs: Vec<Status>) -> Vec<Status> {
    jobs.retain(|job| !(job.is_expired && cancel(kubectl, job).is_ok()));
    jobs
}
