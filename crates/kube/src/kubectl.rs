//! The user's own kubectl, with its login and context. Each command is shown, so that the user learns it.

use std::cell::RefCell;
use std::collections::HashSet;
use std::io::{self, Write};
use std::process::{Command, Stdio};

use hpurun_core::{Error, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;

pub struct Kubectl {
    namespace: Option<String>,
    shown: RefCell<HashSet<String>>,
}

/// What kubectl wrote when it failed.
#[derive(Debug)]
pub(crate) struct KubectlError(pub String);

impl Kubectl {
    /// Without a namespace, that of kubectl's context is used.
    pub fn new(namespace: Option<String>) -> Self {
        Self { namespace, shown: RefCell::default() }
    }

    /// A command as the user would type it.
    pub fn line(&self, args: &[&str]) -> String {
        let namespace = self.namespace.iter().flat_map(|name| ["-n", name.as_str()]);
        let quoted =
            |word: &str| match word.bytes().all(|b| b.is_ascii_alphanumeric() || b"-=,./".contains(&b)) {
                true => word.to_owned(),
                false => shlex::try_quote(word).unwrap_or_default().into_owned(),
            };
        let words = ["kubectl"].into_iter().chain(namespace).chain(args.iter().copied());
        words.map(quoted).collect::<Vec<_>>().join(" ")
    }

    fn command(&self, args: &[&str]) -> Command {
        // A command that polls is shown once.
        let line = self.line(args);
        if self.shown.borrow_mut().insert(line.clone()) {
            tracing::info!("$ {line}");
        }
        tracing::debug!("starting {line}");
        let mut command = Command::new("kubectl");
        command.args(self.namespace.iter().flat_map(|name| ["-n", name])).args(args);
        command
    }

    /// Runs a command with `input` on its stdin, and returns its stdout.
    pub(crate) fn try_run(
        &self,
        args: &[&str],
        input: &str,
    ) -> Result<std::result::Result<Vec<u8>, KubectlError>> {
        let mut command = self.command(args);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().map_err(not_started)?;
        let stdin = child.stdin.take();
        let output = std::thread::scope(|scope| {
            // A kubectl that stops reading says why on stderr.
            scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input.as_bytes())));
            child.wait_with_output()
        })?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        if !output.status.success() {
            return Ok(Err(KubectlError(stderr.trim().to_owned())));
        }
        for warning in stderr.lines().filter_map(|line| line.strip_prefix("Warning: ")) {
            if self.shown.borrow_mut().insert(warning.to_owned()) {
                tracing::warn!("{warning}");
            }
        }
        Ok(Ok(output.stdout))
    }

    /// Like `try_run`, but a failure of kubectl is an error.
    pub(crate) fn run(&self, args: &[&str], input: &str) -> Result<Vec<u8>> {
        Ok(self.try_run(args, input)??)
    }

    /// Runs a command whose output goes straight to the user, and returns whether it succeeded.
    pub fn pass_through(&self, args: &[&str]) -> Result<bool> {
        Ok(self.command(args).status().map_err(not_started)?.success())
    }

    pub(crate) fn list<T: DeserializeOwned>(&self, resource: &str) -> Result<Vec<T>> {
        items(&self.run(&["get", resource, "-o", "json"], "")?)
    }

    /// Like `list`, but empty if the cluster does not have the kind or forbids listing it.
    pub(crate) fn list_if_available<T: DeserializeOwned>(&self, resource: &str) -> Result<Vec<T>> {
        match self.try_run(&["get", resource, "-o", "json"], "")? {
            Err(failure)
                if failure.contains("doesn't have a resource type") || failure.contains("(Forbidden)") =>
            {
                Ok(vec![])
            }
            answer => items(&answer?),
        }
    }
}

fn items<T: DeserializeOwned>(json: &[u8]) -> Result<Vec<T>> {
    #[derive(Deserialize)]
    struct List<T> {
        items: Vec<T>,
    }
    let list = serde_json::from_slice::<List<T>>(json);
    Ok(list.map_err(|error| Error::failed(format!("cannot parse kubectl's output: {error}")))?.items)
}

fn not_started(error: io::Error) -> Error {
    Error::usage(format!("cannot run kubectl: {error}"))
        .fix("add kubectl to PATH; on Voyager's login node, run `module load kubernetes/voyager`")
}

impl KubectlError {
    pub fn contains(&self, text: &str) -> bool {
        self.0.contains(text)
    }
}

impl From<KubectlError> for Error {
    fn from(failure: KubectlError) -> Self {
        let login =
            "check `kubectl config current-context`; on Voyager, run `module load kubernetes/voyager`";
        let account = "check --user and --namespace; ask the cluster's administrators for a namespace and a service account";
        let fixes = [
            ("already exists", "choose another --name, or remove the old job with `hpurun cancel NAME`"),
            (
                "no matches for kind \"MPIJob\"",
                "this cluster has no MPI Operator, so a job must fit on one node",
            ),
            (
                "backoffLimitPerIndex",
                "an array needs Kubernetes 1.29 or later; submit its tasks as separate jobs",
            ),
            (
                "exceeded quota",
                "request fewer resources, or wait for your other jobs to finish (`hpurun status`)",
            ),
            (
                "violates PodSecurity",
                "the namespace's Pod Security level forbids this; see docs/reference/site-profile.md for `claim` and `run_as`",
            ),
            ("namespaces \"", account),
            ("service account", account),
            ("(Forbidden)", account),
            ("Unable to connect", login),
            ("refused", login),
            ("logged in", login),
        ];
        // Earlier lines with a time stamp are kubectl's own log of the same failure.
        let logged = |line: &&str| line.starts_with(['E', 'W']) && line.contains(".go:");
        let lines: Vec<_> = failure.0.lines().filter(|line| !logged(line)).collect();
        let error = Self::failed(format!("kubectl failed: {}", lines.join("\n")));
        match fixes.iter().find(|(sign, _)| failure.contains(sign)) {
            Some((_, fix)) => error.fix(*fix),
            None => error,
        }
    }
}
