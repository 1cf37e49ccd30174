//! The `hpurun` command: it parses a request, calls the crate that does the work, prints, and exits. It links no
//! Python, MPI or torch, so it starts anywhere.

mod cluster;
mod completions;
mod lint;
mod logging;
mod output;
mod plan_text;
mod port;
mod report;
mod requirements;
mod script;
mod studies;
mod training;
mod view;

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use clap::Parser;
use hpurun_core::{Result, secrets};
use hpurun_node::verdicts::Verdict;
use hpurun_request::{Check, CommandLine, Request};

fn main() -> ExitCode {
    let line = CommandLine::parse();
    remember_secrets(&line.request);
    logging::start(&line.logging);
    ExitCode::from(run(line).unwrap_or_else(|error| {
        error.log();
        error.exit_code()
    }))
}

fn run(CommandLine { mut request, logging }: CommandLine) -> Result<u8> {
    if hpurun_launch::is_first_process(&request) {
        return hpurun_launch::run_as_first_process(&request);
    }
    requirements::apply(&mut request)?;
    match request {
        Request::Train(train) => training::train(&train),
        Request::Run(run) => script::run(&run),
        Request::Check(request) => check(&request),
        Request::Manifest(request) => cluster::manifest(&request),
        Request::Lint(request) => lint::run(&request),
        Request::Submit(request) => cluster::submit(&request),
        Request::Status(request) => cluster::status(&request),
        Request::Logs(request) => hpurun_submit::show_logs(&request),
        Request::Cancel(request) => hpurun_submit::cancel(&request).map(|()| 0),
        Request::Resubmit(request) => cluster::resubmit(&request),
        Request::History(request) => cluster::history(&request),
        Request::Cards(request) => cluster::cards(&request),
        Request::Port(request) => port::run(&request),
        Request::Fit(request) => studies::fit(&request, &logging),
        Request::Bench(request) => studies::bench(&request, &logging),
        Request::Compare(request) => studies::compare(&request, &logging),
        Request::Report(request) => report::run(&request),
        Request::Validate(request) => studies::validate(&request, &logging),
        Request::Completions(request) => completions::run(&request),
        Request::Worker(worker) => hpurun_launch::serve_as_worker(&worker),
        Request::Batch(batch) => Err(Command::new("bash").arg(batch.script).exec().into()),
        Request::MakeEnvironment(request) => requirements::make_environment(&request),
        Request::WorkerSession(_) => hpurun_launch::serve_session().map(|()| 0),
        Request::SuperviseRank(_) => hpurun_launch::supervise().map(|()| 0),
        Request::CheckRank(request) => output::text(&hpurun_check::run_as_rank(&request)?).map(|()| 0),
    }
}

fn check(request: &Check) -> Result<u8> {
    let checked = hpurun_check::check(request)?;
    let has_failed = checked.count(Verdict::Fail) > 0;
    if checked.is_first || has_failed {
        if request.json { output::json(&checked) } else { output::text(&checked.to_string()) }?;
    }
    Ok(has_failed.into())
}

fn remember_secrets(request: &Request) {
    let text = |word: std::ffi::OsString| word.to_string_lossy().into_owned();
    let mut words: Vec<_> = std::env::args_os().map(text).collect();
    // Before a job's command, `--secret` only names a Kubernetes Secret.
    if matches!(request, Request::Submit(_) | Request::Manifest(_)) {
        let own = words.iter_mut().take_while(|word| *word != "--");
        own.filter(|word| word.starts_with("--secret")).for_each(String::clear);
    }
    secrets::remember(secrets::find(
        &words,
        std::env::vars_os().map(|(name, value)| (text(name), text(value))),
    ));
}
