//! The script that a converted body runs in, and the variables that it finds there.

use hpurun_core::variables::{CACHES, OUT, REPLACES};
use hpurun_job::{Job, Secret, Site};
use hpurun_shell::{Arg, Variables};

use crate::Submission;
use crate::allocation::Allocation;
use crate::body::Body;
use crate::settings::Settings;

const SUPERVISOR: &str = include_str!("shell/supervisor.sh");
const HOSTS: &str = include_str!("shell/hosts.sh");
/// Set by bash, the image or the script's own first lines.
const ALWAYS_SET: &str = "0 PATH PWD OLDPWD RANDOM SECONDS HOSTNAME PYTHONPATH LD_LIBRARY_PATH PIPESTATUS LINENO UID PPID \
    OPTARG OPTIND REPLY HOME USER SLURM_JOB_ID SLURM_JOBID SLURM_NODELIST SLURM_JOB_NODELIST SLURMD_NODENAME";
/// These are set only for a script that reads them. Slurm sets the first for tasks alone.
const UNEXPORTED: [(&str, &str); 2] =
    [("SLURM_LAUNCH_NODE_IPADDR", "$(first_host)"), ("TMPDIR", "${TMPDIR:-/scratch}")];
const AT_RUN_TIME: &str = r#"export SLURM_JOBID=$SLURM_JOB_ID SLURM_JOB_NODELIST=$(job_hosts | paste -sd,)
export SLURM_NODELIST=$SLURM_JOB_NODELIST SLURMD_NODENAME=$(first_host | sed "s/^127.0.0.1$/$HOSTNAME/")"#;

/// All that a body is converted with, apart from its allocation.
pub struct Context<'a> {
    pub submission: &'a Submission<'a>,
    pub site: &'a Site,
    pub settings: Settings,
    /// Slurm's variables whose values are known in advance, which every job exports.
    pub variables: Vec<(&'static str, String)>,
    pub options: Vec<String>,
}

impl Context<'_> {
    /// Those that are set only for a script that reads them.
    fn on_demand(&self, allocation: &Allocation) -> Vec<(&'static str, String)> {
        vec![
            ("CUDA_VISIBLE_DEVICES", allocation.gpu_list()),
            ("HOME", self.site.storage.home.clone()),
            ("USER", self.site.user.clone().unwrap_or_default()),
        ]
    }

    pub fn secrets<'j>(&'j self, job: &'j Job) -> impl Iterator<Item = &'j Secret> {
        job.secrets.iter().chain(self.submission.secrets)
    }

    pub fn known_variables(&self, allocation: &Allocation, job: &Job) -> Variables {
        let mut known = Variables::default();
        // These have values, so `${NAME:-default}` is not the default.
        set_at_run_time().for_each(|name| known.set(name, None));
        self.array_variables().iter().for_each(|(name, _)| known.set(name, None));
        self.on_demand(allocation).iter().for_each(|(name, value)| known.set(name, Some(value)));
        self.variables.iter().for_each(|(name, value)| known.set_trusted(name, value));
        job.env.iter().for_each(|(name, value)| known.set(name, Some(value)));
        for (number, value) in (1..=9).zip(self.submission.arguments) {
            known.set_trusted(&u32::to_string(&number), value);
        }
        for secret in self.secrets(job) {
            match secret {
                Secret::Key { variable, .. } => known.set(variable, None),
                Secret::Whole(_) => known.allow_others(),
            }
        }
        known
    }

    pub fn provides(&self, name: &str, allocation: &Allocation, job: &Job) -> bool {
        let slurm =
            self.variables.iter().cloned().chain(self.on_demand(allocation)).chain(self.array_variables());
        let is_secret = |secret: &Secret| matches!(secret, Secret::Key { variable, .. } if variable == name);
        slurm.map(|(name, _)| name).chain(set_at_run_time()).any(|provided| provided == name)
            || name.starts_with("BASH")
            || name == "IFS"
            || job.env.contains_key(name)
            || self.secrets(job).any(is_secret)
            || name.parse().is_ok_and(|number: usize| number <= self.submission.arguments.len())
    }

    /// As shell source, in the order in which they must be set.
    fn array_variables(&self) -> Vec<(&'static str, String)> {
        let indices = &self.settings.indices;
        let Some((first, last)) = indices.first().zip(indices.last()) else { return Vec::new() };
        let step = indices.get(1).map_or(1, |second| second - first);
        let id = match indices.windows(2).all(|pair| pair[1] - pair[0] == step) {
            true => format!("$(({first} + {step} * JOB_COMPLETION_INDEX))"),
            false => {
                let list: Vec<_> = indices.iter().map(u32::to_string).collect();
                format!("$(ids=({}); echo \"${{ids[JOB_COMPLETION_INDEX]}}\")", list.join(" "))
            }
        };
        vec![
            ("SLURM_ARRAY_JOB_ID", "$SLURM_JOB_ID".into()),
            ("SLURM_JOB_ID", "$((SLURM_JOB_ID + JOB_COMPLETION_INDEX))".into()),
            ("SLURM_ARRAY_TASK_ID", id),
            ("SLURM_ARRAY_TASK_COUNT", indices.len().to_string()),
            ("SLURM_ARRAY_TASK_MIN", first.to_string()),
            ("SLURM_ARRAY_TASK_MAX", last.to_string()),
            ("SLURM_ARRAY_TASK_STEP", step.to_string()),
        ]
    }
}

fn set_at_run_time() -> impl Iterator<Item = &'static str> {
    ALWAYS_SET.split(' ').chain(UNEXPORTED.map(|(name, _)| name)).chain(CACHES.map(|(name, _)| name))
}

pub fn write(body: &Body, context: &Context, allocation: &Allocation) -> String {
    let quoted = |text: &str| Arg::literal(text).source();
    let stop = match &context.settings.signal {
        None => "kill -TERM $script $(running)".into(),
        Some(signal) if signal.to_script => format!("kill -{} $script", signal.name),
        Some(signal) => format!("kill -{} $(running)", signal.name),
    };
    let to_script = context.settings.signal.iter().filter(|signal| signal.to_script);
    let relay: String = to_script.map(|it| format!("trap 'signal_launches {0}' {0}; ", it.name)).collect();
    let supervisor = SUPERVISOR
        .replace("@STOP@", &stop)
        .replace("@RELAY@", &relay)
        .replace("@OUT@", OUT)
        .replace("@REPLACES@", REPLACES);
    let mut lines = vec![supervisor, HOSTS.into()];
    let reads = |name: &str| body.free.contains(name);
    lines.push("# Slurm's variables. The job's number comes from its UID.".into());
    lines.push("export SLURM_JOB_ID=$((16#$(printf %.7s \"${JOB_UID:-1}\")))".into());
    lines.extend(context.array_variables().iter().map(|(name, source)| format!("export {name}={source}")));
    lines.extend(context.variables.iter().map(|(name, value)| format!("export {name}={}", quoted(value))));
    lines.push(AT_RUN_TIME.into());
    for (name, value) in context.on_demand(allocation).into_iter().filter(|(name, _)| {
        reads(name)
            || *name == "HOME" && body.text.lines().any(|line| line.contains('~') && !line.starts_with('#'))
    }) {
        let export = if ["HOME", "USER"].contains(&name) { "export " } else { "" };
        lines.push(format!("{export}{name}={}", quoted(&value)));
    }
    lines.extend(
        UNEXPORTED.iter().filter(|(name, _)| reads(name)).map(|(name, value)| format!("{name}={value}")),
    );
    lines.extend(context.options.iter().map(|option| format!("set {option}")));
    if !context.submission.arguments.is_empty() {
        let words: Vec<_> = context.submission.arguments.iter().map(|word| quoted(word)).collect();
        lines.push(format!("set -- {}", words.join(" ")));
    }
    let mut in_header = true;
    let original = body.text.lines().filter(|line| {
        in_header &= line.trim().is_empty() || line.starts_with('#');
        !(in_header && (line.starts_with("#SBATCH") || line.starts_with("#!")))
    });
    lines.push("\n# The body of the sbatch file.".into());
    lines.extend(original.skip_while(|line| line.is_empty()).map(String::from));
    lines.join("\n").trim_end().to_owned() + "\n"
}
