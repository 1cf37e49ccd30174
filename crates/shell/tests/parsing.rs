//! Compares how the crate parses scripts with what bash does.

use std::process::Command;

use hpurun_shell::{
    Arg, Call, Kind, MAX_BYTES, ParseError, Script, Tool, Variables, with_here_scripts_quoted,
};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

fn last_args(text: &str) -> Vec<Arg> {
    let script = Script::parse(text).expect(text);
    let steps = script.steps(Variables::default(), &[]);
    steps.into_iter().rfind(|step| !step.context.substituted).expect(text).args
}

fn texts(args: &[Arg]) -> Vec<&str> {
    args.iter().map(|arg| arg.text.as_str()).collect()
}

fn by_bash(text: &str) -> Vec<String> {
    let program = format!("show() {{ printf '%s\\0' show \"$@\"; }}\n{text}");
    let output =
        Command::new("bash").env_remove("BASH_ENV").args(["-c", &program]).output().expect("bash runs");
    String::from_utf8_lossy(&output.stdout).split_terminator('\0').map(String::from).collect()
}

#[test]
fn expansion_agrees_with_bash() {
    for text in [
        "N=2; declare -xr M=8; T=$((N*$M + (1 - 1))); show -np ${T} --x=$N/$M",
        "CMD=\"python3 a.py \\\n   --epochs 3\n --lr 1\"; show $CMD \"$CMD\"",
        "A=(--lr 'a b' # why\n c); A+=(d); show \"${A[@]}\"",
        "A='x y'; A+=' z'; B=\"$A $A\"; show pre$B\"\" '' \\$A \"\\$A \\n\"",
        "show ${UNSET_HERE:-8} a\\ b 2>/dev/null last",
        "f() { local B=$A; }; A=${A:-1}; B=2; show $A $B",
        "N=7; time { show --lr 1 `# it's the rate` \\\n $((10#$N + 1)); } 2>/dev/null",
        "time (show a)",
        "A=; show ${A:-empty} ${A-unset} x",
        "cd . && A=1; show $A",
        "A=1 B=2\nC=3 D=4 # both\nif true; then\n  show $A $D\nfi",
        ": a\n\\\nshow b",
        "A=; show $A \"$A\" \" $A \" {a} x=1 == -f",
    ] {
        assert_eq!(texts(&last_args(text)), by_bash(text), "{text}");
    }
}

#[test]
fn run_time_values_stay_unknown() {
    for text in [
        "N=$(nproc); show $N",
        "N=1; if true; then N=2; fi; show $N",
        "N=1; [ -f x ] && N=2; show $N",
        "N=1; for N in 1 2; do show $N; done",
        "N=1; read N; show ${N:-3}",
        "N=1; N[1]=2; show $N",
        "show $((1/0))",
        "show *.pt",
        "show $((010 + 1))",
        "show data=~/images",
        "N=1; f() { show $N; }; for N in 2; do [ 1 ]; done",
        "f() { N=2; }; N=1; f; show $N",
        "show {a,b}.pt",
        "source settings.sh; N=${N:-1}; show $N",
        "N=1; . ./settings.sh; show $N",
        "N=1; for i in 1 2; do show $N; done; f() { source x; }; N=2; f; show $N",
        "N=1; eval \"$(cat settings)\"; show $N",
        "N=1; export $(xargs <.env); show $N",
        "N=1; S='N=2'; eval $S; show $N",
        ": ${N:=2}; show ${N:-1}",
        "N=1; ((N++)); show $N",
        "N=1; ((N = 2)); show $N",
        "N=1; M=$((N += 1)); show $N",
        "N=1; grep -q a b && N=2; show $N",
        "P='*.pt'; show $P",
        "L=a,b; IFS=,; show $L",
    ] {
        assert_eq!(last_args(text)[1].known(), None, "{text}");
    }
    let args = last_args("OUT=run-$(date); CMD=\"python a.py --out $OUT\"; $CMD \"$1 x\"");
    let source: Vec<_> = args.iter().map(Arg::source).collect();
    assert_eq!(source.join(" "), "python a.py --out ${OUT} \"${1}\"' x'");
}

#[test]
fn a_value_does_not_outlast_the_variable_that_it_read() {
    for text in [
        "R=$(date); C=\"a $R\"; R=2; show $C",
        "C=$(date); C=\"$C b\"; show $C",
        "C=\"a $PWD\"; cd b; show $C",
    ] {
        assert_eq!(texts(&last_args(text)), ["show", "${C}"], "{text}");
    }
    assert_eq!(texts(&last_args("N=1; source venv/bin/activate; show $N")), ["show", "1"]);
}

#[test]
fn a_trace_enters_each_call_of_a_function() {
    let text =
        "f() { show $1_x ${2:-b} $N; }; g() { f x \"$1\"; }; unused() { show never; }; N=1; f a; N=2 g 'c'";
    let script = Script::parse(text).unwrap();
    let shown = script.trace(Variables::default(), &[]).into_iter().filter(|step| step.name() == "show");
    assert_eq!(Vec::from_iter(shown.flat_map(|step| step.args).map(|arg| arg.text)), by_bash(text));
    let endless = Script::parse("f() { f; f; f; f; f; f; f; f; f; }; f").unwrap();
    assert!(endless.trace(Variables::default(), &[]).len() < 100_000);
}

#[test]
fn pipes_bind_tighter_than_lists_even_after_a_redirection() {
    for text in ["a && b 2>&1 | c", "a && b <<E | c\nx\nE"] {
        let script = Script::parse(text).unwrap();
        let Kind::List(members) = &script.statements[0].kind else { panic!("{:?}", script.statements) };
        assert!(matches!(&members[1].1.kind, Kind::Pipeline(stages) if stages.len() == 2), "{text}");
    }
}

#[test]
fn launchers_end_where_their_program_begins() {
    for (text, tool, option, value) in [
        ("time mpirun --mca btl self -x A=1 --tag-output -np 16 a.py -n 2", Tool::Mpirun, "np", "16"),
        ("srun -lK1 -un4 --cpu-bind=none --exclusive a.py -n 2", Tool::Srun, "n", "4"),
        (
            "python3.10 -um torch.distributed.run --standalone --nproc_per_node=8 a.py -n 2",
            Tool::Torchrun,
            "nproc-per-node",
            "8",
        ),
        (
            "env A=1 accelerate launch --multi_gpu --num_processes 2 a.py -n 2",
            Tool::Accelerate,
            "num-processes",
            "2",
        ),
        (
            "uv run --extra x python ../gaudi_spawn.py --use_mpi --world_size 8 a.py -n 2",
            Tool::GaudiSpawn,
            "world-size",
            "8",
        ),
        ("shifter --image=x numactl -N 0 deepspeed --num_gpus 2 a.py -n 2", Tool::Deepspeed, "num-gpus", "2"),
        ("timeout -s INT 1h /bin/bash -euo pipefail a.py -n 2", Tool::Shell, "o", "pipefail"),
    ] {
        let args = last_args(text);
        let call = Call::of(&args).unwrap();
        assert_eq!((call.tool, call.value(&[option]).unwrap().text.as_str()), (tool, value), "{text}");
        assert_eq!(texts(call.rest), ["a.py", "-n", "2"], "{text}");
    }
}

#[test]
fn size_and_depth_are_limited_but_long_chains_are_not() {
    assert_eq!(Script::parse(&"a".repeat(MAX_BYTES + 1)).unwrap_err(), ParseError::TooLarge);
    assert_eq!(
        Script::parse(&format!("{}a{}", "$(".repeat(500), ")".repeat(500))).unwrap_err(),
        ParseError::TooLarge
    );
    assert_eq!(last_args(&format!("{}last", "a && ".repeat(5000)))[0].text, "last");
    assert_eq!(last_args(&format!("A=x; {}show $A", "A=$A$A; ".repeat(200)))[1].known(), None);
    assert!(matches!(Script::parse("a; b\nc 'd"), Err(ParseError::Syntax(5..=7))));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_text_parses_or_gives_an_error(text in r#"(srun |python |-n|-|é|a|A=|\$A|\$\{A|\$\(|\(\(|[ ;&|<>(){}'"\\\n#=]|<<E|bash <<E\n|\nE\n|if |then |fi){0,14}"#) {
        if let Ok(script) = Script::parse(&with_here_scripts_quoted(&text).unwrap_or(text)) {
            for step in script.steps(Variables::default(), &[]) {
                prop_assert!(script.text.get(step.statement.span.clone()).is_some());
                prop_assert!(Call::of(&step.args).is_none_or(|call| call.rest.len() < step.args.len()));
            }
        }
    }

    #[test]
    fn a_value_that_is_called_known_is_the_one_that_bash_finds(lines in prop::collection::vec(select(vec![
        "A=1", "A=", "B=$A", "B=\"$A $B\"", "A=${A:-2}", "B=${B-3}", ": ${A:=4}", "((A++))", "unset A", "A+=5",
        "source <(echo A=6)", "eval A=7", "false && A=8", "cd . && B=9", "f() { A=10; }", "f", "(A=11)",
        "for A in 12; do :; done", "export $(echo B=13)", "A=$(echo 14)",
    ]), 1..6)) {
        let text = format!("{}\nshow \"$A\" \"$B\" \"${{A:-a}}\"", lines.join("\n"));
        for (arg, real) in last_args(&text).iter().zip(by_bash(&text)) {
            prop_assert!(arg.known().is_none_or(|known| known == real), "{} in {}", arg.text, text);
        }
    }

    #[test]
    fn a_script_in_a_here_document_does_the_same_in_quotes(
        operator in select(vec!["<<E", "<< 'E'", "<<-E", "-e <<\"E\"", "<<E | cat", "<<E 2>&1 && echo"]),
        indent in select(vec!["", "  ", "\t", "\n", " \n\n ", "# note\n"]),
        words in prop::collection::vec(select(vec![
            "a", "$A", "\\$B", "\"$A b\"", "'$A'", "'\"'", "\\\"", "\\\\\\\\", "\"$(echo \"c  d\")\"", "`echo \"e\"`", "\\\n",
            "${C:-\"f\"}", "$((1 + 2))",
        ]), 0..5),
    ) {
        let text = format!("export A=1; bash {operator}\n{indent}B=2\nprintf '%s\\0' {} z\nE\nshow end", words.join(" "));
        let quoted = with_here_scripts_quoted(&text).expect(&text);
        prop_assert_eq!((by_bash(&quoted), quoted.lines().count()), (by_bash(&text), text.lines().count()), "{}", quoted);
    }

    #[test]
    fn quoted_text_parses_back_to_the_same_words(words in prop::collection::vec("[ -~é\n]{0,8}", 1..4)) {
        let text = format!("show {}", shlex::try_join(words.iter().map(String::as_str)).unwrap());
        let args = last_args(&text);
        prop_assert_eq!(texts(&args[1..]), words);
    }
}
