//! The user's own kubectl, with its login and context. Each command is shown, so that the user learns it.

use std::cell::RefCell;
use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use hpurun_core::{Error, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;

/// kubectl itself waits for ever for a server that does not answer.
pub(crate) const TIME_LIMIT: Duration = Duration::from_secs(60);
pub(crate) const NO_ANSWER: &str = "the cluster did not answer";

pub struct Kubectl {
    namespace: Option<String>,
    shown: RefCell<HashSet<String>>,
}

/// What kubectl wrote when it failed.
#[derive(Debug)]
pub(crate) struct KubectlError(pub String);

type Answer = std::result::Result<Vec<u8>, KubectlError>;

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

    pub(crate) fn command(&self, args: &[&str]) -> Command {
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
    pub(crate) fn try_run(&self, args: &[&str], input: &str) -> Result<Answer> {
        let (answer, stderr) = run_within(self.command(args), input, TIME_LIMIT).map_err(not_started)?;
        let warnings = stderr.lines().filter_map(|line| line.strip_prefix("Warning: "));
        warnings.for_each(|warning| self.warn_once(warning));
        Ok(answer.ok_or_else(|| KubectlError(stderr.trim().to_owned())))
    }

    pub(crate) fn warn_once(&self, warning: &str) {
        if self.shown.borrow_mut().insert(warning.to_owned()) {
            tracing::warn!("{warning}");
        }
    }

    /// Like `try_run`, but a failure of kubectl is an error.
    pub(crate) fn run(&self, args: &[&str], input: &str) -> Result<Vec<u8>> {
        Ok(self.try_run(args, input)??)
    }

    pub(crate) fn list<T: DeserializeOwned>(&self, resource: &str) -> Result<Vec<T>> {
        items(&self.run(&["get", resource, "-o", "json"], "")?)
    }

    /// Like `list`, but `None` if the user may not. A kind that the cluster does not have has no objects.
    pub(crate) fn list_if_allowed<T: DeserializeOwned>(
        &self,
        resource: &str,
        flags: &[&str],
    ) -> Result<Option<Vec<T>>> {
        match self.try_run(&[&["get", resource, "-o", "json"], flags].concat(), "")? {
            Err(failure) if failure.contains("(Forbidden)") => Ok(None),
            Err(failure) if failure.is_unknown_kind() => Ok(Some(Vec::new())),
            answer => items(&answer?).map(Some),
        }
    }
}

/// Returns its stdout if it succeeded, and its stderr.
fn run_within(mut command: Command, input: &str, limit: Duration) -> io::Result<(Option<Vec<u8>>, String)> {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let (stdin, input) = (child.stdin.take(), input.to_owned());
    // A kubectl that stops reading says why on stderr.
    thread::spawn(move || stdin.map(|mut stdin| stdin.write_all(input.as_bytes())));
    let (stdout, stderr) = (read_all(child.stdout.take()), read_all(child.stderr.take()));
    let Ok(stdout) = stdout.recv_timeout(limit) else {
        let _ = child.kill().and_then(|()| child.wait());
        return Ok((None, format!("{NO_ANSWER} within {}", humantime::format_duration(limit))));
    };
    let stderr = String::from_utf8_lossy(&stderr.recv_timeout(limit).unwrap_or_default()).into_owned();
    Ok((child.wait()?.success().then_some(stdout), stderr))
}

pub(crate) fn read_all(stream: Option<impl Read + Send + 'static>) -> mpsc::Receiver<Vec<u8>> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut bytes = Vec::new();
        let _ = stream.map(|mut stream| stream.read_to_end(&mut bytes));
        sender.send(bytes)
    });
    receiver
}

fn items<T: DeserializeOwned>(json: &[u8]) -> Result<Vec<T>> {
    #[derive(Deserialize)]
    struct List<T> {
        items: Vec<T>,
    }
    let list = serde_json::from_slice::<List<T>>(json);
    Ok(list.map_err(|error| Error::failed(format!("cannot parse kubectl's output: {error}")))?.items)
}

pub(crate) fn not_started(error: io::Error) -> Error {
    Error::usage(format!("cannot run kubectl: {error}"))
        .fix("add kubectl to PATH; on Voyager's login node, run `module load kubernetes/voyager`")
}

impl KubectlError {
    pub fn contains(&self, text: &str) -> bool {
        self.0.contains(text)
    }

    /// kubectl says the same when it could not ask which kinds there are.
    fn is_unknown_kind(&self) -> bool {
        let could_not_ask = ["couldn't get current server", "couldn't get resource list for kubeflow.org"];
        self.contains("doesn't have a resource type") && !could_not_ask.iter().any(|text| self.contains(text))
    }
}

impl From<KubectlError> for Error {
    fn from(failure: KubectlError) -> Self {
        let login =
            "check `kubectl config current-context`; on Voyager, run `module load kubernetes/voyager`";
        let account = "check --user and --namespace; ask the cluster's administrators for a namespace and a service account";
        let fixes = [
            (
                "already exists",
                "choose another --name, continue the old job with `hpurun resubmit NAME`, or remove it with `hpurun cancel NAME`",
            ),
            (
                "no matches for kind \"MPIJob\"",
                "this cluster has no MPI Operator, so a job must fit on one node",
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
            (NO_ANSWER, login),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_that_never_ends_is_an_error() {
        let mut silent = Command::new("sleep");
        silent.arg("600");
        let answer = run_within(silent, "", Duration::from_millis(50)).unwrap();
        assert_eq!(answer, (None, "the cluster did not answer within 50ms".into()));
    }
}
