//! `hpurun manifest`, and what `submit` refuses before it needs a cluster. containers/tests has the rest.
#![cfg(test)]

use std::path::Path;
use std::process::{Command, Output};

use hpurun_core::Findings;
use serde_json::{Value, json};
use tempfile::TempDir;

const HPURUN: &str = env!("CARGO_BIN_EXE_hpurun");

/// A login node with no kubectl.
struct Login(TempDir);

impl Login {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn run(&self, line: &str) -> Output {
        let mut hpurun = Command::new(HPURUN);
        hpurun.env_clear().env("USER", "ada").env("HOME", self.0.path()).env("PATH", self.0.path());
        hpurun.current_dir(self.0.path()).args(shlex::split(line).unwrap()).output().unwrap()
    }

    fn object(&self, flags: &str) -> Value {
        let output = self.run(&format!("manifest --json {flags}"));
        assert!(output.status.success(), "{output:?}");
        serde_json::from_slice(&output.stdout).unwrap()
    }

    fn container(&self, flags: &str) -> Value {
        let spec = &self.object(flags)["spec"];
        let holder = spec.pointer("/mpiReplicaSpecs/Launcher").unwrap_or(spec);
        holder["template"]["spec"]["containers"][0].clone()
    }

    fn refusal(&self, line: &str) -> String {
        let output = self.run(line);
        assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.0.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
}

fn variable(container: &Value, name: &str) -> Value {
    container["env"].as_array().unwrap().iter().find(|variable| variable["name"] == name).unwrap()["value"]
        .clone()
}

#[test]
fn the_tutorial_manifests_are_the_generators_output_and_lint_clean() {
    let (shipped, fresh) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("../../manifests"), TempDir::new().unwrap());
    let generate = Command::new(shipped.join("generate.sh")).arg(fresh.path()).env("HPURUN", HPURUN).status();
    assert!(generate.unwrap().success());
    let manifests = |folder: &Path| {
        let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        let paths = paths.filter(|path| {
            path.extension().is_some_and(|it| it == "yaml") && !path.ends_with("kustomization.yaml")
        });
        let named =
            paths.map(|path| (path.file_name().unwrap().to_owned(), std::fs::read_to_string(path).unwrap()));
        named.collect::<std::collections::BTreeMap<_, _>>()
    };
    assert!(manifests(&shipped) == manifests(fresh.path()), "run manifests/generate.sh");

    let linted = Login::new().run(&format!("lint --json '{}'", shipped.display()));
    let Findings { mut findings } = serde_json::from_slice(&linted.stdout).unwrap();
    // The CUDA twin is rightly told that Voyager has no NVIDIA cards.
    let expected = ["Kustomization", "nvidia.com/gpu"];
    findings.retain(|finding| !expected.iter().any(|word| finding.message.contains(word)));
    assert_eq!(findings, []);
}

#[test]
fn cards_set_the_rank_count_unless_the_command_has_one() {
    let login = Login::new();
    let args = |flags| login.container(flags)["args"].clone();
    assert_eq!(args("--cards 16 -- run train.py -n 3"), json!(["run", "-n", "16", "train.py", "-n", "3"]));
    assert_eq!(args("--cards 8 -- hpurun train -n4"), json!(["train", "-n4"]));
    assert_eq!(
        args("--cards 8 -- run --nproc-per-node 8 a.py"),
        json!(["run", "--nproc-per-node", "8", "a.py"])
    );
    assert_eq!(args("--cards 16 -- check"), json!(["check", "-n", "16", "--cards", "8"]));
    assert_eq!(args("--cards 0 -- run prepare.py"), json!(["run", "prepare.py"]));
}

#[test]
fn the_job_follows_the_commands_own_grace_and_folder() {
    let container = Login::new().container("--cards 1 -- train --grace 300 --out runs/a");
    assert_eq!(variable(&container, "HPURUN_GRACE"), "300s");
    assert_eq!(variable(&container, "HPURUN_OUT"), "/home/ada/runs/a");
    assert_eq!(variable(&container, "HPURUN_RESUME"), "false");
}

#[test]
fn slips_show_before_the_queue() {
    let login = Login::new();
    for (flags, told) in [
        ("--cards 12 -- train", "fix: --cards 8 or --cards 16"),
        ("--cards 8 -- python train.py --lr 1", "-- run train.py --lr 1"),
        ("--cards 8 -- train --epoch 3", "'--epochs'"),
        ("--cards 4 -- train -n 8", "8 ranks"),
        ("--cards 1 --time 90 -- train", "such as 45s"),
        ("--cards 1 --memory 64GB -- train", "such as 64Gi"),
        ("--cards 1 --array 4 -- train --out here", "same --out"),
        ("--cards 1 --site nowhere.toml -- train", "nowhere.toml"),
        ("--cards 1 --generation gaudi2 -- train", "--show-labels"),
        ("--cards 1 --env UNSET -- train", "UNSET is not set"),
        ("--cards 1 --user ../root -- train", "--user"),
        ("--cards 1 --mount /data:/mnt -- train", "its own path"),
        ("--cards 1 --mount /data:rw -- train", "DIR:ro"),
        ("--cards 1 --chdir=~/work -- train", "$HOME"),
        ("--cards 8 --memory 1000Gi -- train", "--generation"),
        ("--cards 1 -- hpurun", "hpurun command"),
    ] {
        let stderr = login.refusal(&format!("manifest {flags}"));
        assert!(stderr.contains(told), "{flags}: {stderr}");
    }
}

#[test]
fn the_users_own_profile_applies_and_flags_win() {
    let login = Login::new();
    login.write(
        ".config/hpurun/site.toml",
        "extends = 'voyager'\nuser = 'al'\ndefaults = { retries = 3, keep = '1m' }",
    );
    let job = login.object("--cards 1 --retries 5 -- run 'src/My Model.py'");
    assert_eq!(
        (&job["metadata"]["name"], &job["metadata"]["namespace"]),
        (&json!("my-model"), &json!("al-restricted"))
    );
    assert_eq!(
        (&job["spec"]["backoffLimit"], &job["spec"]["ttlSecondsAfterFinished"]),
        (&json!(5), &json!(60))
    );
    assert_eq!(login.object("--site voyager --cards 1 -- train")["metadata"]["namespace"], "ada-restricted");
}

#[test]
fn the_job_starts_here_only_if_pods_mount_this_folder() {
    let login = Login::new();
    assert_eq!(login.container("--cards 1 -- train")["workingDir"], "/home/ada");
    assert_eq!(
        login.container("--cards 1 --mount . -- train")["workingDir"],
        json!(login.0.path().canonicalize().unwrap())
    );
    assert_eq!(login.object("--cards 1 --mount /home/ada/ -- train"), login.object("--cards 1 -- train"));
    let unmounted = login.run("manifest --cards 1 --chdir . -- train");
    assert!(unmounted.status.success() && String::from_utf8_lossy(&unmounted.stderr).contains("add --mount"));
}

#[test]
fn every_profile_in_the_docs_makes_a_manifest() {
    let login = Login::new();
    let page = include_str!("../../../docs/reference/site-profile.md");
    let profiles: Vec<_> =
        page.split("```toml").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    assert_eq!(profiles.len(), 3);
    for profile in profiles {
        login.write("site.toml", profile);
        assert_eq!(login.object("--site site.toml --cards 16 -- train")["kind"], "MPIJob");
    }
}

#[test]
fn more_ranks_than_cards_are_not_submitted() {
    for (command, told) in [
        ("bench --cards 1,8,16 --dataset sample", "the command starts 16 ranks, but --cards is 8"),
        ("run torchrun --nproc_per_node 8 train.py", "without the other launcher"),
    ] {
        let output = Login::new().run(&format!("submit --cards 8 --image hpurun:1 -- {command}"));
        assert!(String::from_utf8_lossy(&output.stderr).contains(told), "{output:?}");
    }
}

#[test]
fn a_missing_kubectl_is_explained() {
    let login = Login::new();
    for line in ["submit --cards 1 --image hpurun:1 -- check", "status", "logs a", "cancel a"] {
        assert!(login.refusal(line).contains("module load kubernetes/voyager"), "{line}");
    }
}

#[test]
fn what_would_fail_after_the_queue_is_not_submitted() {
    let login = Login::new();
    let home = login.0.path().canonicalize().unwrap();
    let profile = format!("extends = 'voyager'\nstorage.home = {home:?}\nvolumes.home.path = {home:?}");
    login.write(".config/hpurun/site.toml", &profile);
    login.write("train.py", "");
    for (command, cause) in [
        ("run trian.py", "would not find"),
        ("bench --cards 1 trian.py", "would not find"),
        ("status", "needs your kubectl"),
        ("run --requirements r.txt train.py", "before the --"),
        ("train", "cannot run kubectl"),
        ("run train.py", "cannot run kubectl"),
        ("run /in/the/image.py", "cannot run kubectl"),
        ("bench --cards 1 train.py", "cannot run kubectl"),
    ] {
        assert!(login.refusal(&format!("submit --cards 1 -- {command}")).contains(cause), "{command}");
    }

    login.write("requirements.txt", "einops\nFlash_Attn==2.7\n");
    login.write("attention.py", "import os\nfrom flash_attn import flash_attn_func\n");
    login.write("needs.py", "import attention\n");
    login.write("optional.py", "try:\n    import attention\nexcept ImportError:\n    pass\n");
    for (line, cause) in [
        ("--requirements requirements.txt -- run needs.py", "attention.py:2 imports flash_attn"),
        ("--requirements requirements.txt -- run -m needs", "attention.py:2 imports flash_attn"),
        (
            "--requirements requirements.txt -- run optional.py",
            "left out 1 package built for NVIDIA GPUs: flash-attn",
        ),
        ("--requirements absent.txt -- run train.py", "there is no such file"),
        ("--requirements requirements.txt -- run --python python3 train.py", "would hide"),
        ("--snapshot -- train", "needs a script"),
        ("--snapshot --from-sbatch job.sh", "cannot freeze a batch script"),
        ("--snapshot -- run /elsewhere/train.py", "cannot freeze"),
        ("--snapshot -- run python ../train.py", "cannot freeze"),
        ("--snapshot -- run --out here train.py", "absolute path"),
    ] {
        assert!(login.refusal(&format!("submit --cards 1 {line}")).contains(cause), "{line}");
    }
}

#[test]
fn a_token_stays_out_of_a_printed_manifest() {
    let output = Login::new()
        .run("manifest --cards 1 --env HF_TOKEN=abcdefgh --env NOTE=plain -- run a.py --token ijklmnop");
    let [manifest, said] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(manifest.contains("plain") && !manifest.contains("abcdefgh") && !manifest.contains("ijklmnop"));
    assert!(said.contains("create secret generic a-env"), "{said}");
}
