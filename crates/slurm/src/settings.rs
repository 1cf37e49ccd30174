//! The header's options other than its size.

use std::path::{Component, Path, PathBuf};

use hpurun_core::Severity::{Note, Warning};
use hpurun_job::{Array, Job, Site};
use hpurun_shell::listed;

use crate::allocation::{self, Allocation};
use crate::header::{Directive, Header};
use crate::notes::Notes;
use crate::values::{self, Signal};

/// Slurm requeues without limit, and only after a node's failure or preemption. Kubernetes retries any failure.
const RETRIES_FOR_REQUEUE: u32 = 3;
const MAPPABLE: [&str; 8] =
    ["partition", "qos", "account", "constraint", "reservation", "dependency", "mail-type", "mail-user"];

/// Settings that need a wrapper script.
#[derive(Default)]
pub struct Settings {
    pub indices: Vec<u32>,
    /// What SIGTERM is turned into.
    pub signal: Option<Signal>,
}

/// Applies the profile's `[slurm.OPTION.VALUE]` tables.
pub fn map_through_profile(header: &mut Header, site: &mut Site, notes: &mut Notes) {
    for (kind, line) in
        allocation::gpu_types(header).into_iter().filter(|(kind, _)| !allocation::is_slice(kind))
    {
        if !site.apply_slurm_option("gpu-type", &kind) {
            let fix = "pass --generation to choose the cards, or map the type in a site profile";
            notes.note("not-mapped", line, format!("the GPU type `{kind}` is dropped"), fix);
        }
    }
    for name in MAPPABLE {
        let Some(Directive { value, line, .. }) = header.take(name) else { continue };
        if value.split([',', '|']).any(|choice| site.apply_slurm_option(name, choice)) {
            continue;
        }
        let message =
            format!("--{name}={value} is dropped, because the site profile of {} does not map it", site.name);
        let wait = "`hpurun submit --wait` waits until the job ends";
        match name {
            "dependency" => {
                let fix = format!("{wait}, so chain two such commands with &&");
                notes.warning("not-mapped", line, format!("{message}, so the job starts immediately"), fix)
            }
            "mail-type" | "mail-user" => {
                let fix = format!("{wait}, and `hpurun status` shows the result");
                notes.note("not-mapped", line, message, fix)
            }
            _ => notes.note(
                "not-mapped",
                line,
                message,
                format!("if the site has an equivalent, add [slurm.{name}.{value:?}] to a site profile"),
            ),
        }
    }
}

pub fn apply(
    header: &mut Header,
    slurm_name: &str,
    allocation: &Allocation,
    job: &mut Job,
    site: &mut Site,
    notes: &mut Notes,
) -> Settings {
    let mut settings = Settings::default();
    match header.parse("time", values::time, "02:00:00", notes) {
        Some((time, _)) if !time.is_zero() => job.time = time,
        none => {
            let message = format!(
                "the header has no time limit, so the site profile's default of {} minutes is used",
                job.time.as_secs() / 60
            );
            let fix = "pass --time, for example --time 2d";
            notes.warning("no-time-limit", none.map_or(1, |(_, line)| line), message, fix);
        }
    }
    if let Some(((indices, limit), line)) =
        header.parse("array", values::array, "0-15%4, with at most 100000 tasks", notes)
    {
        if allocation.pods > 1 {
            let fix = "submit each task separately, or make each task fit on one node";
            notes.error("unsupported", line, "a job array cannot contain multi-node jobs", fix);
        }
        let size = indices.len() as u32;
        job.array = Some(Array { size, parallelism: limit.unwrap_or(size).min(size) });
        settings.indices = indices;
    }
    if let Some((hosts, line)) = header.parse("exclude", values::hosts, "node[01-04],node09", notes) {
        let message = "the job avoids these nodes, if this cluster has nodes with the same names";
        notes.note("translated", line, message, "`kubectl get nodes` lists the node names");
        job.avoid_nodes.extend(hosts);
    }
    if let Some((signal, line)) = header.parse("signal", values::signal, "USR1@120", notes) {
        job.grace = signal.ahead;
        let seconds = signal.ahead.as_secs();
        if signal.to_script || signal.reaches_ranks() {
            let message = format!(
                "SIG{} is sent at the time limit or when the job is cancelled, with a grace period of {seconds} s",
                signal.name
            );
            notes.note("translated", line, message, "nothing to do");
            settings.signal = Some(signal).filter(|signal| signal.to_script || signal.name != "TERM");
        } else {
            let message = format!(
                "SIG{} cannot be sent to the ranks, so they get SIGTERM, with a grace period of {seconds} s",
                signal.name
            );
            let fix = "make the program save a checkpoint on SIGTERM or SIGUSR1";
            notes.warning("not-translated", line, message, fix);
        }
    }
    match header.take_last(&["requeue", "no-requeue"]) {
        Some(Directive { name: "requeue", line, .. }) => {
            job.retries = RETRIES_FOR_REQUEUE;
            let message = format!(
                "the job is retried up to {RETRIES_FOR_REQUEUE} times after a failure of any kind, not only after a node's failure or preemption"
            );
            notes.warning("not-translated", line, message, "pass --retries to change the number");
        }
        Some(_) => job.retries = 0,
        None => {}
    }
    if let Some(Directive { value, line, .. }) = header.take("chdir") {
        let folder = resolve(job.folder(site), &value);
        check_mounted(&folder, line, site, notes);
        job.working_dir = Some(folder);
    }
    if let Some(directive) = header.take("export") {
        export(&directive, job, notes);
    }
    output(header, slurm_name, job, site, notes);
    settings
}

/// `path` as the system finds it from `base`: `..` leads out of the folder that a link points to.
fn resolve(base: &str, path: &str) -> String {
    follow(base, path, |folder| folder.canonicalize().ok().filter(|_| folder.is_symlink()))
}

/// Where the shell's `cd` leads, for which `..` only removes the name before it.
pub fn change_folder(base: &str, path: &str) -> String {
    follow(base, path, |_| None)
}

fn follow(base: &str, path: &str, target: impl Fn(&Path) -> Option<PathBuf>) -> String {
    let mut resolved = PathBuf::new();
    for part in Path::new(base).join(path).components() {
        match part {
            Component::ParentDir => {
                resolved = target(&resolved).unwrap_or(resolved);
                resolved.pop();
            }
            _ => resolved.push(part),
        }
    }
    resolved.to_string_lossy().into_owned()
}

/// Whether a path is on a volume, or in a folder that every Pod has.
pub fn is_reachable(path: &str, site: &Site) -> bool {
    let top = path.split('/').nth(1).unwrap_or_default();
    site.volume_of(path).is_some()
        || listed("bin dev etc lib lib64 proc run sbin scratch sys tmp usr var", top)
}

pub fn check_mounted(folder: &str, line: usize, site: &Site, notes: &mut Notes) {
    if site.volume_of(folder).is_none() && folder != "/scratch" && folder != "/tmp" {
        let top = folder.split('/').nth(1).unwrap_or_default();
        let message = match top {
            "scratch" => format!("{folder} is on a disk that starts empty, and is deleted when the Pod ends"),
            _ => format!("Pods do not mount {folder}"),
        };
        let fix =
            format!("change it and any other such path in /{top} to one on this cluster, or pass --mount");
        notes.warning("not-mounted", line, message, fix);
    }
}

fn export(directive: &Directive, job: &mut Job, notes: &mut Notes) {
    let line = directive.line;
    for entry in directive.value.split(',') {
        match entry.split_once('=') {
            Some((name, value)) => drop(job.env.insert(name.into(), value.into())),
            None if ["NONE", "NIL"].contains(&entry.to_uppercase().as_str())
                || job.env.contains_key(entry) => {}
            None if entry.eq_ignore_ascii_case("ALL") => {
                let message =
                    "this shell's environment variables are not copied; the job uses those of its image";
                let fix = "pass --env NAME for each one that the job needs";
                notes.note("not-translated", line, message, fix);
            }
            None => {
                let message = format!(
                    "{entry} is not copied from this shell, because its value would be visible in the manifest"
                );
                let fix = format!("pass --env {entry}, or --secret for a token");
                notes.warning("not-translated", line, message, fix);
            }
        }
    }
}

/// The run folder, which has a log for each rank, is put where the output file was.
fn output(header: &mut Header, slurm_name: &str, job: &Job, site: &mut Site, notes: &mut Notes) {
    let (out, error) = (header.take("output"), header.take("error"));
    let pattern = out.as_ref().or(error.as_ref()).map(|directive| directive.value.as_str());
    if let Some(pattern) = pattern.filter(|pattern| !["none", "/dev/null"].contains(pattern)) {
        // A backslash anywhere turns the replacements off.
        let user = site.user.as_deref().unwrap_or_default();
        let expand = |part: &str| part.replace("%x", slurm_name).replace("%u", user).replace('%', "\0");
        let path = if pattern.contains('\\') {
            pattern.replace('\\', "")
        } else {
            pattern.split("%%").map(expand).collect::<Vec<_>>().join("%")
        };
        let fixed = path.split('\0').next().unwrap_or_default();
        let folder = resolve(job.folder(site), &fixed[..fixed.rfind('/').map_or(0, |slash| slash + 1)]);
        if site.volume_of(&folder).is_some_and(|volume| !volume.read_only) {
            site.storage.runs = folder;
        }
    }
    for Directive { name, line, .. } in out.into_iter().chain(error) {
        let message = format!(
            "instead of the --{name} file, each rank has a log under {}/{}-JOB_UID",
            site.storage.runs, job.name
        );
        notes.note("translated", line, message, "`hpurun logs -f NAME` shows all output live");
    }
}

pub fn report_unused(header: &Header, notes: &mut Notes) {
    for Directive { name, line, .. } in &header.directives {
        let (severity, fix) = match *name {
            "exclusive" => (
                Warning,
                "request all cards of a node to have it alone, and set --cpus-per-task for $SLURM_CPUS_ON_NODE",
            ),
            "tmp" => (Note, "each Pod has a local disk at /scratch"),
            "wait" | "test-only" => (Warning, "use `hpurun submit --wait` or `--dry-run`"),
            "begin" | "hold" | "deadline" => (Warning, "submit the job when it should start"),
            "nodelist" | "nodefile" => (Warning, "pass --generation or --exclude to choose nodes"),
            "input" => (Warning, "redirect the file in the script, with <"),
            "export-file" | "get-user-env" => {
                (Warning, "pass --env NAME for each variable that the job needs")
            }
            "container" => (Warning, "pass --image"),
            "wrap" => (Warning, "put the command in the body of the file"),
            "ntasks-per-socket" | "ntasks-per-core" | "mincpus" => {
                (Warning, "set the size with --ntasks-per-node and --cpus-per-task")
            }
            "comment" | "open-mode" | "clusters" | "wckey" => (Note, "nothing to do"),
            _ => (
                Note,
                "nothing to do: Kubernetes schedules the job, and hpurun binds each rank to CPUs near its card",
            ),
        };
        notes.add(severity, "not-translated", *line, format!("--{name} is dropped"), fix.into());
    }
}
