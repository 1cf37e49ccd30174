//! sbatch files, and the jobs and findings that they give.

mod body;
mod header;

use hpurun_job::{Job, Site, Task};
use hpurun_kube::Manifest;
use hpurun_slurm::{Conversion, Submission, convert};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

const TWO_NODES: &str = include_str!("../fixtures/two-nodes.sbatch");
const SUBMISSION: Submission = Submission {
    file: "job.sbatch",
    folder: Some("/home/ada/work"),
    chdir: None,
    cards: None,
    time: None,
    arguments: &[],
    variables: &[],
    secrets: &[],
    shell_variables: &[],
    has_requirements: false,
};

fn converted_as(text: &str, submission: &Submission) -> Conversion {
    let conversion =
        convert(text, submission, &Site::voyager().for_user("ada")).expect("the text is within the limits");
    if let Some(manifest) = conversion.job.as_ref().and_then(|job| Manifest::new(job, &conversion.site).ok())
    {
        let yaml = manifest.to_yaml().expect("it can be written");
        let found = hpurun_lint::lint("job.yaml", &yaml, &conversion.site).expect("it can be read");
        // The conversion itself warns of idle cards.
        assert!(found.iter().all(|finding| finding.rule == "idle-cards"), "{found:?} for {text}");
    }
    if let Some(Job { task: Task::Hpurun(words), .. }) = &conversion.job {
        assert!(hpurun_request::Request::parse(words.clone()).is_ok(), "{words:?} for {text}");
    }
    conversion
}

fn converted(text: &str) -> Conversion {
    converted_as(text, &SUBMISSION)
}

/// A file with one `#SBATCH` line for each part of `header` between semicolons.
fn file(header: &str, body: &str) -> String {
    let lines: String = header.split("; ").map(|options| format!("#SBATCH {options}\n")).collect();
    format!("#!/bin/bash\n{lines}{body}\n")
}

fn job(text: &str) -> Job {
    let conversion = converted(text);
    conversion.job.unwrap_or_else(|| panic!("{text}\n{:#?}", conversion.findings))
}

/// The job's command, or the body of its script without the word that names each launch's launchers.
fn task(job: &Job) -> String {
    match &job.task {
        Task::Hpurun(words) => words.join(" "),
        Task::Script(script) => {
            let mut parts =
                script.text.split("sbatch file.\n").last().unwrap_or_default().trim_end().split("_launch ");
            let start = parts.next().unwrap_or_default().to_owned();
            parts
                .fold(start, |all, part| all + "_launch " + part.split_once(' ').map_or("", |(_, rest)| rest))
        }
        other => panic!("{other:?}"),
    }
}

/// Each warning and error as `line rule`.
fn problems(text: &str) -> Vec<String> {
    let findings = converted(text)
        .findings
        .into_iter()
        .filter(|finding| finding.severity != hpurun_core::Severity::Note);
    findings.map(|finding| format!("{} {}", finding.line.unwrap_or(0), finding.rule)).collect()
}

#[test]
fn two_nodes_become_one_launch_and_each_dropped_line_is_reported() {
    let Conversion { job, site, findings } = converted(TWO_NODES);
    let job = job.unwrap();
    let command = ["run", "-n", "16", "train.py", "--epochs", "90", "--tag", "first try"];
    assert_eq!(job.task, Task::Hpurun(command.map(String::from).into()));
    assert_eq!((job.name.as_str(), job.cards, job.time.as_secs()), ("resnet-50", 16, 36 * 3600));
    assert_eq!(
        (job.working_dir.as_deref(), site.storage.runs.as_str()),
        (Some("/home/ada/work/resnet"), "/home/ada/work/logs")
    );
    assert_eq!(
        (job.env["WANDB_MODE"].as_str(), job.env["SLURM_JOB_NAME"].as_str()),
        ("offline", "ResNet_50")
    );
    assert!(!job.env.keys().any(|name| name.starts_with("MASTER") || name.starts_with("NCCL")));
    let mut lines: Vec<_> = findings.iter().filter_map(|finding| finding.line).collect();
    lines.dedup();
    assert_eq!(lines, [3, 6, 9, 11, 12, 13, 15, 16, 17, 18, 19, 20, 22, 25]);
    assert_eq!(problems(TWO_NODES), ["12 dropped", "13 dropped"]);
    let with_packages = converted_as(TWO_NODES, &Submission { has_requirements: true, ..SUBMISSION });
    assert!(with_packages.findings.iter().all(|finding| finding.severity == hpurun_core::Severity::Note));
    assert!(
        findings
            .iter()
            .any(|finding| finding.line == Some(13) && finding.fix.contains("--requirements FILE"))
    );
}

#[test]
fn line_ends_and_a_byte_order_mark_change_nothing() {
    for text in [TWO_NODES.to_owned(), format!("{TWO_NODES}echo done\n")] {
        let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let saved = hpurun_core::text::decode(saved.as_bytes()).unwrap();
        let (clean, saved) = (converted(&text), converted(&saved));
        assert_eq!((clean.job, clean.findings), (saved.job, saved.findings));
    }
}

#[test]
fn cr_line_endings_are_rejected() {
    let error = convert(&TWO_NODES.replace('\n', "\r"), &SUBMISSION, &Site::voyager()).unwrap_err();
    assert_eq!(error.message, "job.sbatch has CR line endings");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_file_is_refused_or_gives_a_script_that_bash_accepts(place: Index, cut in 0..40_usize, inserted in "[-=:#&|;$(){}'\"\\\\é 0-9n\n]{0,4}") {
        let mut text = format!("{TWO_NODES}echo done\n");
        let start = place.index(text.len());
        text.replace_range(start..(start + cut).min(text.len()), &inserted);
        let parses = |text: &str| std::process::Command::new("bash").args(["-n", "-c", text]).output().map(|run| run.status.success());
        if let Some(Job { task: Task::Script(script), .. }) = converted(&text).job && parses(&text)? {
            prop_assert!(parses(&script.text)?, "{}", script.text);
        }
    }

    #[test]
    fn a_launcher_is_converted_or_reported_whatever_is_around_it(
        before in prop::collection::vec(select(vec![
            "srun", "srun -n1", "srun $X", "time", "env A=1", "wrap", "wrap exec --", "uv run", "uv run --new x", "shifter",
            "apptainer exec a.sif", "$X", "./wrap.sh", "ssh node",
        ]), 0..4),
        launcher in select(vec!["torchrun --nproc_per_node 2", "mpirun -n 2 python", "python gaudi_spawn.py --world_size 2"]),
        form in select(vec!["_", "bash -c '_'", "srun -n1 bash -c 'cd a; _'", "sh -c '_' name", "A=$(_)", "C='_'; $C", "f() { _; }; f", "eval '_'", "retry '_'"]),
    ) {
        let line = form.replace('_', &format!("{} {launcher} a.py", before.join(" ")));
        let text = file("-t5 -G2", &format!("read X\n{line}\ntrue"));
        let is_reported = problems(&text).iter().any(|problem| problem.starts_with("4 ") && !problem.ends_with("idle-cards"));
        let is_converted = converted(&text).job.is_some_and(|job| task(&job).contains("_launch -n 2 a.py"));
        prop_assert!(is_reported || is_converted, "{}", line);
    }

    #[test]
    fn no_header_value_causes_a_panic(options in prop::collection::vec((
        select(vec!["-N", "-n", "-c", "-G", "-t", "-a", "-x", "-o", "-J", "-D", "--mem=", "--mem-per-cpu=", "--gres=gpu:", "--gpus-per-task=", "--ntasks-per-node=", "--ntasks-per-gpu=", "--signal=", "-", "--"]),
        "0|1|8|65535|4294967295|9999999T|[-0-9:,%@\\[\\]aGé]{0,6}",
    ), 1..6)) {
        let header: Vec<_> = options.iter().map(|(option, value)| format!("{option}{value}")).collect();
        let conversion = converted(&file(&header.join("; "), "srun python train.py"));
        prop_assert_eq!(conversion.job.is_none(), conversion.findings.iter().any(|finding| finding.severity == hpurun_core::Severity::Error));
    }
}
