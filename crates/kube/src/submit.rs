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
    // A cluster accepts a Job whose Pods it will reject, and then keeps trying to create them.
    for (spec, _) in manifest.pods().into_iter().filter(|_| manifest.layout.kind != Kind::Pod) {
        let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "dry-run-"}, "spec": spec});
        pod["spec"]["restartPolicy"] = "Never".into();
        match kubectl.try_run(DRY_RUN, &pod.to_string())? {
            // This tells the limit even to a user who may not list quotas.
            Err(failure) if failure.contains("exceeded quota") => {
                let cards = manifest.layout.cards * manifest.layout.pods;
                if let Some((name, key, limit)) = quota::card_limit(&failure.0).filter(|it| it.2 < cards) {
                    return Err(quota::beyond(name, key, &cards.to_string(), &limit.to_string()));
                }
            }
            // Some sites let users create Jobs but not Pods.
            Err(failure) if failure.contains("cannot create resource") => {}
            answer => drop(answer?),
        }
    }
    if let Some(secret) = manifest.secret(&Value::Null) {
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

/// Creates the job, and then the Secret that it owns, which Kubernetes deletes with it.
pub fn create(kubectl: &Kubectl, manifest: &Manifest) -> Result<()> {
    let name = manifest.object["metadata"]["name"].as_str().unwrap_or_default();
    let created = kubectl.try_run(CREATE, &manifest.object.to_string())?.map_err(|failure| {
        let is_refusal = failure.contains("Error from server");
        let error = Error::from(failure);
        if is_refusal {
            error
        } else {
            error.fix(format!("it may have been created: see `hpurun status {name}`"))
        }
    })?;
    let Some(secret) = manifest.secret(&serde_json::from_slice(&created).unwrap_or_default()) else {
        return Ok(());
    };
    kubectl.run(CREATE, &secret.to_string()).map(drop).inspect_err(|_| {
        // Without its Secret, it would only hold cards.
        let _ = kubectl.run(&["delete", manifest.layout.kind.resource(), name, "--wait=false"], "");
    })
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
