use std::collections::BTreeSet;

use crate::{JOB, MPIJOB, POD, edited, findings, pod_running};

/// A manifest and all of its findings, each as `rule @ text on its line` and separated by ` & `.
type Case = (String, &'static str);

fn expectations(text: &str) -> Vec<(&str, &str)> {
    let parts = text.split(" & ").filter(|_| !text.is_empty());
    parts.map(|one| one.split_once(" @ ").unwrap_or_else(|| panic!("{one:?} is not `rule @ text`"))).collect()
}

#[test]
#[should_panic(expected = "is not `rule @ text`")]
fn a_malformed_expectation_is_not_dropped() {
    expectations("one-rule @ text & another-rule@text");
}

fn check(cases: Vec<Case>) {
    let mut wrong = Vec::new();
    for (text, expected) in cases {
        let found = findings(&text);
        let expected = expectations(expected);
        let line = |number: Option<usize>| text.lines().nth(number.unwrap_or(1) - 1).unwrap_or_default();
        let agrees = found
            .iter()
            .zip(&expected)
            .all(|(finding, (rule, source))| finding.rule == *rule && line(finding.line).contains(source));
        if !agrees || found.len() != expected.len() || found.iter().any(|finding| finding.fix.is_empty()) {
            let shown: Vec<_> =
                found.iter().map(|finding| format!("{finding}\n  at: {}", line(finding.line))).collect();
            wrong.push(format!(
                "expected {expected:?} in ...{}\n{}",
                &text[text.len().saturating_sub(120)..],
                shown.join("\n")
            ));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n\n"));
}

fn each(base: &str, edits: &[(&str, &str, &'static str)]) -> Vec<Case> {
    edits.iter().map(|(old, new, expected)| (edited(base, old, new), *expected)).collect()
}

fn scripts(cases: &[(&str, &'static str)]) -> Vec<Case> {
    cases.iter().map(|(script, expected)| (pod_running(script), *expected)).collect()
}

#[rustfmt::skip]
fn structure() -> Vec<Case> {
    let pod = each(POD, &[
        ("  hostIPC", "\thostIPC", "yaml-syntax @ hostIPC"),
        ("  hostIPC: true", "  hostIPC: false\n  hostIPC: true", "duplicate-key @ hostIPC: true"),
        ("kind: Pod", "kind: pod", "unknown-kind @ kind"),
        ("kind: Pod", "kind: Service", "not-checked @ kind"),
        ("kind: Pod", "kind: Pod # hpurun: allow final-slep", "unknown-rule @ allow"),
        ("      env:", "      envs:", "unknown-field @ envs & execution-mode @ python3"),
        ("mountPath", "mountpath", "unknown-field @ mountpath"),
        ("      image:", "      #", "missing-field @ name: main"),
        ("value: \"1\"", "value: 1", "wrong-type @ value"),
        ("value: \"1\"", "value: yes", "wrong-type @ value"),
        ("value: \"1\"", "value: !!str 1", ""),
        ("3600", "1h", "wrong-type @ 1h"),
        ("3600", "-1", "bad-value @ -1"),
        ("type: Directory", "type: directory", "bad-value @ directory"),
        ("64Gi", "64GB", "bad-quantity @ 64GB"),
        ("16Gi", "512m", "bad-quantity @ 512m"),
        ("16Gi", "16", "bad-quantity @ 16"),
        ("16Gi", "1288490188800m", ""),
        ("16Gi", "129e6", ""),
        ("name: digits", "name: My_Digits", "bad-name @ My_Digits"),
        ("name: digits", "generateName: digits-", ""),
        ("name: digits", "name: digits.v1", ""),
        ("  volumes:", "  volumes:\n    - {name: home, emptyDir: {}}", "duplicate-name @ - name: home"),
        ("ada-restricted", "yourusername-restricted", "placeholder @ namespace"),
        ("ada-restricted", "<username>-restricted", "placeholder @ namespace"),
        ("/home/ada", "/home/$USER", "placeholder @ hostPath"),
        ("/home/ada", "/home/yourfolder", "placeholder @ hostPath"),
        ("/home/ada", "/home/youri", ""),
        ("gaudi-docker", "PROJECT_ID", "bad-name @ PROJECT_ID"),
        ("/home/ada", "/home/ada/usernames", ""),
        ("vault.habana.ai", "${REGISTRY}", "placeholder @ REGISTRY"),
        ("vault.habana.ai", "$REGISTRY", "placeholder @ REGISTRY"),
        ("gaudi: 2", "gaudi: ${CARDS}", "placeholder @ CARDS"),
        ("name: digits", "name: \"job-{{ .Name }}\"", "placeholder @ job-"),
        ("      resources:", "        - {name: OUT, value: \"${HOME}/out\"}\n      resources:", "unexpanded-variable @ OUT"),
        ("      resources:", "        - name: HF_TOKEN\n          value: abcdefgh\n      resources:", "plain-secret @ abcdefgh"),
        ("      resources:", "        - {name: TOKEN, value: /run/token}\n        - {name: API_KEY, value: $(KEY)}\n      resources:", ""),
        ("/home/ada", "~/ada", "bad-mount @ ~"),
        ("{name: home, m", "{name: hone, m", "bad-mount @ hone"),
        ("  volumes:", "  volumes:\n    - {name: spare, emptyDir: {}}", "unused-volume @ spare"),
        ("cpu: 500m", "cpu: 25", "request-limit @ requests"),
        ("cpu: 500m", "cpu: 24000m", ""),
        ("cpu: 500m", "habana.ai/gaudi: 1", "request-limit @ requests"),
        ("95000Mi", "95G", "request-limit @ 95G"),
        (" habana.ai/gaudi", " habana.ai/guadi", "unknown-resource @ guadi"),
        (" habana.ai/gaudi", " gpu", "unknown-resource @ gpu"),
        (" habana.ai/gaudi", " nvidia.com/gpu", "foreign-resource @ nvidia"),
        ("cpu: 24", "cpu: 24\n          rdma/hca: 1", ""),
        ("gaudi: 2", "gaudi: 16", "exceeds-node @ gaudi: 16"),
        ("64Gi", "4Ti", ""),
        ("95000Mi", "4Ti", "exceeds-node @ 4Ti"),
        ("cpu: 24", "cpu: 150", ""),
        ("gaudi: 2", "gaudi: 3", "card-share @ gaudi: 3"),
        ("hugepages-2Mi: 95000Mi", "", "no-huge-pages @ habana.ai"),
        ("95000Mi", "2000Mi", "few-huge-pages @ 2000Mi"),
        ("hostIPC: true", "", "small-shm @ name: main"),
        ("activeDeadlineSeconds: 3600", "", "no-time-limit @ spec"),
        ("restartPolicy: Never", "", "restarts-for-ever @ spec"),
    ]);
    let job = each(JOB, &[
        ("batch/v1", "v1", "unknown-kind @ apiVersion"),
        ("batch/v1", "batch.volcano.sh/v1alpha1", "not-checked @ kind"),
        ("stage: one", "stage: 1", "wrong-type @ stage"),
        ("stage: one", "stage: a b", "bad-name @ stage"),
        ("backoffLimit: 1", "", "no-retry-limit @ spec"),
        ("restartPolicy: Never", "", "restart-policy @ spec"),
        ("[python3, fetch.py]", "[python3, fetch.py, --token, abcdefgh]", "plain-secret @ command"),
        ("[python3, fetch.py]", "[python3, fetch.py, '${OUT}']", "unexpanded-variable @ command"),
        ("[python3, fetch.py]", "[python3, fetch.py, 'out=${paths.root}', $(OUT), --eos-token, endoftext]", ""),
        ("[python3, fetch.py]", "python3 fetch.py", "wrong-type @ command"),
        ("[python3, fetch.py]", "[python3 fetch.py]", "split-command @ command"),
        ("[python3, fetch.py]", "[sh, -c, python3, fetch.py]", "split-command @ command"),
        ("[python3, fetch.py]", "[sh, -c, 'python3 \"$0\"', fetch.py]", ""),
        ("[python3, fetch.py]", "[bash, -c, python3 fetch.py, bash]", ""),
        ("[python3, fetch.py]", "[python3, fetch.py]\n          resources: {limits: {cpu: 500}}", "exceeds-node @ cpu"),
        ("[python3, fetch.py]", "[python3, fetch.py]\n          resources: {limits: {cpu: 104, memory: 368G}}", ""),
        ("[python3, fetch.py]", "[sh, -c, 'pip install requests; python3 fetch.py $FROM_THE_IMAGE']", ""),
    ]);
    let long = format!("name: {}", "a".repeat(55));
    let mpijob = each(MPIJOB, &[
        ("name: digits", &long, "bad-name @ name"),
        ("name: digits", &long[..long.len() - 1], ""),
        ("v2beta1", "v1", "old-mpijob @ apiVersion"),
        ("    Worker:", "    Workers:", "unknown-role @ Workers"),
        ("replicas: 1", "replicas: 2", "bad-replicas @ replicas"),
        ("backoffLimit: 0", "backoffLimit: 0\n    suspend: false", "newer-operator @ suspend"),
        ("cleanPodPolicy: Running", "", "workers-kept @ runPolicy"),
        ("name: launcher", "name: launcher\n              resources: {limits: {habana.ai/gaudi: 1}}", "launcher-cards @ resources"),
        ("/home/ada/}", "/home/ada/old}", "volume-mismatch @ old"),
        ("- {name: home, mountPath: /work}", "- {name: home, mountPath: /home}", "missing-worker-mount @ mpirun"),
        ("ssh-keygen -A; /usr/sbin/sshd; ", "", "worker-without-sshd @ sleep 365d"),
        ("ssh-keygen -A; ", "", "no-host-keys @ *image"),
        ("ssh-keygen -A; /usr/sbin/sshd; sleep 365d", "/usr/sbin/sshd; tail -f /dev/null", "no-host-keys @ *image"),
        ("ssh-keygen -A; /usr/sbin/sshd; sleep 365d", "/usr/sbin/sshd -De -f /work/sshd_config", ""),
        ("command: [sh", "# [sh", "no-host-keys @ *image"),
        ("ssh-keygen -A; /usr/sbin/sshd; sleep 365d", "/work/start.sh", ""),
        ("*image", "gaudi-docker/1.19.0/ubuntu22.04/habanalabs/pytorch", "image-mismatch @ 1.19.0"),
        ("NODES=2", "NODES=4", "too-many-ranks @ mpirun"),
        ("slotsPerWorker: 8", "", "too-many-ranks @ mpirun"),
        ("gaudi: 8", "gaudi: 4", "too-many-ranks @ mpirun & card-share @ limits"),
        ("NODES=2", "NODES=1", "idle-cards @ mpirun"),
        ("NODES=2", "NODES=$(wc -l </etc/mpi/hostfile)", ""),
        ("slotsPerWorker: 8", "slotsPerWorker: 16", "slots-mismatch @ slots"),
        ("mpirun -np $RANKS", "hpurun run -n 32 train.py", "too-many-ranks @ hpurun"),
        ("mpirun -np $RANKS", "hpurun run train.py -n 32", ""),
    ]);
    let one_slot = edited(MPIJOB, "slotsPerWorker: 8", "slotsPerWorker: 1");
    let per_node = edited(&edited(&one_slot, "-np $RANKS", "-np 2"), "python3", "torchrun --nproc-per-node 8");
    let by_mpich = edited(&one_slot, "slotsPerWorker: 1", "slotsPerWorker: 1\n  mpiImplementation: MPICH");
    let oversubscribed = edited(&one_slot, "NODES=2;", "NODES=2; export OMPI_MCA_rmaps_base_oversubscribe=1;");
    let old_image = edited(&edited(MPIJOB, "1.21.4", "1.15.1"), "command: [sh", "# [sh");
    let limited_workers = edited(&edited(MPIJOB, "activeDeadlineSeconds: 7200", ""), "hostIPC: true", "hostIPC: true\n          activeDeadlineSeconds: 60\n          restartPolicy: OnFailure");
    let hello = edited(&pod_running("echo hello"), "hugepages-2Mi: 95000Mi", "");
    [pod, job, mpijob, [POD, JOB, MPIJOB, &per_node, &by_mpich, &oversubscribed, &old_image, &limited_workers, &hello].map(|clean| (clean.into(), "")).into()].concat()
}

#[rustfmt::skip]
fn exit_statuses() -> Vec<Case> {
    scripts(&[
        ("python3 train.py\nsleep 3000", "lost-exit-status @ sleep & final-sleep @ sleep"),
        ("python3 train.py\ncp -r out /work\nexit $?", "lost-exit-status @ cp"),
        ("python3 train.py\npython3 evaluate.py", "lost-exit-status @ evaluate"),
        ("python3 main.py\necho \"ended with $?\"", "lost-exit-status @ echo"),
        ("set -e\ncd /work && python3 train.py 2>&1 | tee log", "lost-exit-status @ tee"),
        ("set -e\npython3 train.py || true", "lost-exit-status @ true"),
        ("set -e\npython3 train.py && echo good\necho over", "lost-exit-status @ over"),
        ("set -e\nset +e\nCMD='python3 train.py'\ntime $CMD\nexit 0", "lost-exit-status @ exit"),
        ("python3 train.py &\nwait", "lost-exit-status @ &"),
        ("if [ -d /work ]; then\n  bash run_model.sh\nfi\ndate", "lost-exit-status @ date"),
        ("set -e\npython3 train.py\nsleep 3000", "final-sleep @ sleep"),
        ("python3 train.py && tail -f /dev/null", "final-sleep @ tail"),
        ("python3 train.py || { echo failed; date; }", "lost-exit-status @ failed"),
        ("uv run --no-sync python train.py\necho over", "lost-exit-status @ over"),
        ("conda run -n lab python main.py\necho over", "lost-exit-status @ over"),
        ("numactl -N 0 python3 train.py | tee log", "lost-exit-status @ tee"),
        ("python3 train.py\n[ $? -eq 0 ] && echo good || echo bad", "lost-exit-status @ good"),
        ("python3 train.py\ncode=$?\ncp -r out /work\n[ $code -eq 0 ] && echo good", ""),
        ("python3 train.py || { sleep 5; python3 train.py; }", ""),
        ("python3 train.py --dry-run || true\npython3 train.py", ""),
        ("set -e\npython3 train.py\npython3 notify.py || true", ""),
        ("set -e\npython3 train.py\npython3 plot_training.py | tee summary", ""),
        ("fit() {\n  python3 train.py\n  echo over\n}\nfit", "lost-exit-status @ over"),
        ("fit() { python3 $1; }\nfit train.py | tee log", "lost-exit-status @ tee"),
        ("bash -c '\n  python3 train.py\n  echo over'", "lost-exit-status @ over"),
        ("set -e\nmpirun --allow-run-as-root -n 2 bash -c 'python3 train.py | tee log'", "lost-exit-status @ tee"),
        ("C='python3 train.py'\neval $C\necho over", "lost-exit-status @ over"),
        ("bash go.sh\necho over", "lost-exit-status @ over"),
        ("fit() { python3 train.py; return $?; }\nunused() { python3 train.py; echo over; }\nfit", ""),
        ("set -e\nfit() { python3 train.py; echo over; }\nfit\neval 'python3 train.py; echo over'", ""),
        ("bash -ec 'python3 train.py; echo over'", ""),
        ("sleep 3600", ""),
        ("python3 prepare_data.py\npython3 train.py", ""),
        ("python3 -c 'import torch'\necho fine", ""),
        ("set -euo pipefail\npython3 train.py | tee log\necho over", ""),
        ("python3 train.py\ncode=$?\ncp -r out /work\nexit $code", ""),
        ("python3 train.py | tee log\nexit ${PIPESTATUS[0]}", ""),
        ("python3 train.py || { echo failed; exit 1; }\necho over", ""),
        ("python3 train.py || exit\necho over", ""),
        ("if ! python3 train.py; then exit 1; fi\necho over", ""),
        ("python3 train.py &\nwait $!", ""),
        ("exec python3 train.py\necho never", ""),
        ("python3 train.py\ntest -f model.pt", ""),
        ("trap 'exit 1' ERR\npython3 train.py\necho over", ""),
    ])
}

#[rustfmt::skip]
fn meaning() -> Vec<Case> {
    let pod = scripts(&[
        ("python3 train.py --lr 1 \\ # high\n  --epochs 3", "comment-after-continuation @ high & lost-exit-status @ epochs"),
        ("set -e\npython3 train.py \\  # short\n  --epochs 3", "comment-after-continuation @ short"),
        ("set -e\npython3 train.py \\\n  # --lr 1 \\\n  --epochs 3", "comment-after-continuation @ --lr"),
        ("CMD=\"python3 train.py \\\n  #--lr 1 \\\n  --epochs 3\"\n$CMD", "comment-after-continuation @ --lr"),
        ("set -e\npython3 train.py \\ \n  --epochs 3", "broken-continuation @ train.py"),
        ("set -e\npython3 train.py\n  --lr 1\n  --epochs 3", "broken-continuation @ --lr"),
        ("# a comment \\ # with anything\npython3 train.py --out my\\ run --tag '\\ #1' \\\n  --epochs 3 # few", ""),
        ("#export DATA=/work/data\npython3 train.py --data $DATA", "commented-out-variable @ --data"),
        ("#DATA=/old\nDATA=/new\npython3 train.py --data $DATA", ""),
        ("#DATA=/old\necho $DATA\npython3 train.py ${EXTRA:-}", ""),
        ("python3 train.py --data $DATA", "unset-variable @ --data"),
        ("source /work/env.sh\npython3 train.py --data $DATA", ""),
        ("export PYTHONPATH=/work:$PYTHONPATH\nfor lr in 1 2; do read -r a; echo $lr $a $1 $HOME; done", ""),
        ("echo ok\necho it's", "unclosed-quote @ it's"),
        ("if true; then\n  echo", "unread-script @ echo"),
        ("hl-smi\npip install timm\napt-get install -y git\npython3 train.py", "install-with-cards @ pip"),
        ("V=1.13.0\ngit clone -b $V https://github.com/HabanaAI/Model-References", "install-with-cards @ git & release-mismatch @ git"),
        ("git clone -b 1.21.0 https://github.com/HabanaAI/Model-References", "install-with-cards @ git"),
        ("pip install git+https://github.com/HabanaAI/DeepSpeed.git@1.19.0", "install-with-cards @ pip & release-mismatch @ pip"),
        ("torchrun --nproc_per_node=8 train.py", "too-many-ranks @ torchrun"),
        ("hpurun train -n 1", "idle-cards @ hpurun"),
        ("hpurun train --autocast --epochs 3", "idle-cards @ hpurun"),
        ("hpurun train $(cat flags)", ""),
        ("hpurun train --autocast --ranks=8", "too-many-ranks @ hpurun"),
        ("hpurun run --out /work/a --nproc-per-node 8 a.py", "too-many-ranks @ hpurun"),
        ("hpurun run --resume -n8 a.py", "too-many-ranks @ hpurun"),
        ("hpurun run --resume ./solver -n 99", ""),
        ("hpurun bench --cards 1,2,4", "too-many-ranks @ hpurun"),
        ("hpurun bench --cards=1,2", ""),
        ("hpurun compare --devices cuda,hpu", "idle-cards @ hpurun"),
        ("hpurun run -n 2 torchrun --nproc_per_node 2 train.py", "too-many-ranks @ hpurun"),
        ("hpurun run -n 2 gaudi_spawn.py --world_size 2 run_glue.py", "too-many-ranks @ hpurun"),
        ("hpurun run -n 1 torchrun --nproc_per_node 2 train.py", ""),
        ("hpurun run -n 2 python3 train.py", ""),
        ("python3 ../gaudi_spawn.py --use_mpi --world_size 4 run_glue.py", "too-many-ranks @ gaudi_spawn"),
        ("python3 gaudi_spawn.py --world_size 2 --use_deepspeed run_glue.py", ""),
        ("go() {\n  torchrun --nproc_per_node $1 a.py\n}\ngo 4", "too-many-ranks @ torchrun"),
        ("bash -c '\n  cd /work\n  torchrun --nproc_per_node 4 a.py'", "too-many-ranks @ torchrun"),
        ("mpirun --allow-run-as-root -n 2 bash -c 'cd /work && torchrun --nproc_per_node 2 a.py'", "too-many-ranks @ mpirun"),
        ("mpirun --allow-run-as-root -n 4 python3 dataparallel.py", "too-many-ranks @ mpirun"),
        ("set -e\nmpirun --allow-run-as-root -n 4 python3 prepare.py\nhpurun train -n 2", ""),
        ("profiler record torchrun --nproc_per_node 4 a.py", "too-many-ranks @ profiler"),
        ("N=4\nsource /work/env.sh\ntorchrun --nproc_per_node $N a.py", ""),
        ("bash -c 'python3 train.py \\ # high\n  --epochs 3'", "comment-after-continuation @ high & lost-exit-status @ epochs"),
        ("export WANDB_API_KEY=abcdefgh\npython3 train.py \\\n  --token ijklmnop --api-key $WANDB_API_KEY", "plain-secret @ abcdefgh & plain-secret @ ijklmnop"),
        ("accelerate launch --num_processes 8 train.py", "too-many-ranks @ accelerate"),
    ]);
    let commented_env = edited(&pod_running("python3 train.py --out $results"), "      resources:", "        #- name: results\n        #  value: /work\n      resources:");
    let under_sh = edited(&pod_running("cd /work\ndeclare -x A=1"), "/bin/bash", "/bin/sh");
    let no_mode = edited(POD, "PT_HPU_LAZY_MODE", "OTHER");
    let quoted = edited(POD, "|\n          python3 /work/train.py", "\"cd /work;\\n\n          python3 \\\"train.py\\\";\n          echo over\"");
    let errexit = edited(&pod_running("python3 train.py\necho over"), "-c]", "-ec]");
    let mpijob = each(MPIJOB, &[
        ("NODES=2;", "NODES=2; # whole nodes", "folded-comment @ whole & unset-variable @ mpirun"),
        ("                    --prefix", "                  --prefix", "broken-continuation @ mpirun"),
        ("train.py\n                       --epochs", "train.py \\\n                  --epochs", "broken-continuation @ mpirun"),
        ("until ssh digits-worker-1.digits true; do sleep 1; done;", "sleep 20s;", "sleep-for-workers @ sleep"),
        ("--prefix", "--map-by ppr:4:socket:PE=6 --prefix", "hard-coded-cores @ --map-by"),
        ("--prefix", "--map-by ppr:4:package --prefix", "open-mpi-version @ --map-by"),
        ("1.21.4", "1.23.0", "open-mpi-version @ mpirun"),
        (" --allow-run-as-root", "", "mpirun-as-root @ mpirun"),
        ("-x PT_HPU_LAZY_MODE=1", "", "execution-mode @ mpirun"),
    ]);
    let unforwarded = edited(&edited(MPIJOB, "-x PT_HPU_LAZY_MODE=1", ""), "NODES=2;", "NODES=2; export PT_HPU_LAZY_MODE=1;");
    let others = vec![
        (commented_env, "commented-out-variable @ --out"),
        (under_sh, "needs-bash @ declare"),
        (no_mode.clone(), "execution-mode @ python3"),
        (edited(&no_mode, "python3", "hpurun run"), ""),
        (unforwarded, "execution-mode @ mpirun"),
        (quoted, "lost-exit-status @ echo over"),
        (errexit, ""),
    ];
    [pod, mpijob, others].concat()
}

pub fn all() -> Vec<Case> {
    [structure(), exit_statuses(), meaning()].concat()
}

#[test]
fn structural_errors() {
    check(structure());
}

#[test]
fn lost_and_kept_exit_statuses() {
    check(exit_statuses());
}

#[test]
fn semantic_errors() {
    check(meaning());
}

#[test]
fn whether_a_pod_trains_does_not_depend_on_its_scripts_name() {
    for name in ["train", "main", "run", "x", "setup", "prepare_data"] {
        for command in [format!("python3 {name}.py"), format!("bash {name}.sh"), format!("./{name}")] {
            let text = edited(&pod_running(&command), "hugepages-2Mi: 95000Mi", "");
            assert!(crate::rules(&text).contains(&"no-huge-pages".into()), "{command}");
        }
    }
}

#[test]
fn every_rule_has_a_case_and_a_unique_name() {
    let cases = all();
    let covered: BTreeSet<_> =
        cases.iter().flat_map(|(_, expected)| expectations(expected)).map(|(rule, _)| rule).collect();
    let mut rules: Vec<_> = hpurun_lint::rules().map(|rule| rule.name).collect();
    rules.sort_unstable();
    assert_eq!(Vec::from_iter(covered), rules);
}

#[test]
fn a_program_that_is_not_known_may_need_huge_pages() {
    let without_pages = edited(POD, "hugepages-2Mi: 95000Mi", "");
    let (start, _) = without_pages.split_once("      command:").unwrap();
    let running = |command| format!("{start}      {command}");
    check(vec![
        (running("command: [fit-model]"), "few-huge-pages @ habana.ai"),
        (running(""), "few-huge-pages @ habana.ai"),
        (running("command: [hl-smi]"), ""),
    ]);
}

#[test]
fn a_script_in_a_here_document_is_read() {
    check(scripts(&[(
        "bash <<E\n  echo\n  torchrun --nproc_per_node 8 train.py\nE",
        "too-many-ranks @ torchrun",
    )]));
}
