//! The loop's decisions, with no process behind them: notices go in, and orders and a verdict come out.

use std::net::{TcpListener, TcpStream};
use std::path::Path;

use hpurun_core::Topology;
use hpurun_core::record::{RankRecord, Status};
use hpurun_request::FolderFlags;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;
use signal_hook::consts::{SIGQUIT, SIGUSR2};

use super::*;
use crate::wire::{self, Frame};
use crate::{Job, Placement, Stream, Work};

const RANKS: u32 = 2;
const LOST_PEER: &str = "Connection closed by peer";

#[derive(Clone, Copy, Debug)]
enum Input {
    Signal(i32),
    Exit {
        rank: u32,
        code: i32,
        log: &'static str,
    },
    /// An engine's last report, with the signal that it stopped for.
    Finish(u32, Option<i32>),
    Vanish(u32),
    Timeout,
}

use Input::{Finish, Signal, Timeout, Vanish};

fn exit(rank: u32, code: i32) -> Input {
    Input::Exit { rank, code, log: "" }
}

struct Silent;

impl Observer for Silent {
    fn starting(&self, _: &[&RankPlan], _: &Path) {}

    fn event(&self, _: &Event) {}

    fn output(&self, _: Stream, _: &[u8]) -> std::io::Result<()> {
        Ok(())
    }
}

fn script() -> Work {
    Work::Program(Vec::new())
}

fn engine() -> Work {
    let options = json!({
        "engine": "torch", "model": "cnn", "data": {"dataset": "sample", "mirrors": []}, "precision": "fp32",
        "batch_size": 1, "test_batch_size": 1, "epochs": 1, "learning_rate": 1, "gamma": 1, "seed": 1, "dropout": true,
        "log_interval": 1, "patience": 1, "resume": false, "save_model": false, "graphs": false,
    });
    Work::Train { options: serde_json::from_value(options).unwrap(), engine: "engine".into() }
}

fn notice(input: Input, at: f64) -> Option<Notice> {
    Some(match input {
        Signal(signal) => Notice::Signal(signal),
        Input::Exit { rank, code, log } => {
            let record = RankRecord { rank, exit_code: Some(code), ..RankRecord::default() };
            let exit = Exit { record, at, out_of_memory: false, cards: Vec::new(), findings: Vec::new() };
            Notice::Report(rank, Report::Exited(exit.into()), LogEnd { all: log.into(), stderr: log.into() })
        }
        Finish(rank, signal) => {
            let finished = Finished { signal, ..Finished::default() };
            Notice::Report(rank, Report::Event(Event::Finished(finished)), LogEnd::default())
        }
        Vanish(rank) => Notice::Disconnected(rank, LogEnd::default()),
        Timeout => return None,
    })
}

#[derive(Debug)]
struct Played {
    status: Status,
    exit_code: u8,
    failed_rank: Option<u32>,
    /// What the last rank was ordered: the numbers of signals, with 9 for the order to kill.
    orders: Vec<i32>,
    is_over: bool,
}

/// Gives the inputs to a run whose ranks have started, until it is over.
fn play(work: Work, inputs: &[Input]) -> Played {
    let job = Job { grace: Duration::from_secs(25), ..Job::new("run", work) };
    let plan = Plan { job, placement: Placement::Alone { as_rank: false }, ranks: Vec::new() };
    let (out, environment) = (tempfile::tempdir().unwrap(), Environment::current());
    let request = FolderFlags::at(out.path());
    let folder = RunFolder::claim(&request, "run", &plan.placement, Duration::ZERO, &environment).unwrap();
    let mut watch = Watch::new(&plan, &environment, folder.into(), Arc::new(Silent), mpsc::channel().0);

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut far_ends = Vec::new();
    for rank in 0..RANKS {
        let supervisor = Sender::of(&TcpStream::connect(listener.local_addr().unwrap()).unwrap()).unwrap();
        far_ends.push(listener.accept().unwrap().0);
        let (token, node, topology) = (String::new(), String::new(), Topology::on_one_node(rank, RANKS));
        let hello = Hello { token, topology, node, free_port: 0, interface: None };
        let member = Member { hello, supervisor, plan: None, last_event: None, exit: None, is_gone: false };
        watch.members.insert(rank, member);
    }
    watch.has_started = true;
    watch.enter(Phase::Running);
    for &input in inputs {
        let before = watch.phase;
        // Time runs out only where the loop has set a limit.
        if before == Phase::Over || (matches!(input, Timeout) && watch.deadline.is_none()) {
            continue;
        }
        watch.advance(notice(input, hpurun_core::now()));
        assert!(watch.phase >= before, "{before:?} went back to {:?}", watch.phase);
    }
    let is_over = watch.phase == Phase::Over;
    let record = watch.ending().record;
    let mut last = far_ends.pop().unwrap();
    let orders = std::iter::from_fn(|| match wire::receive(&mut last).ok()? {
        Frame::Message(Order::Signal(signal)) => Some(signal),
        Frame::Message(Order::Kill) => Some(9),
        _ => panic!("an order that only the start may give"),
    });
    let (exit_code, failed_rank) =
        (record.exit_code.unwrap(), record.failure.and_then(|failure| failure.rank));
    Played { status: record.status, exit_code, failed_rank, orders: orders.collect(), is_over }
}

#[track_caller]
fn check(work: Work, inputs: &[Input], (status, exit_code): (Status, u8), orders: &[i32]) -> Played {
    let played = play(work, inputs);
    assert!(played.is_over, "{played:?}");
    assert_eq!((played.status, played.exit_code, &played.orders[..]), (status, exit_code, orders));
    played
}

#[test]
fn a_warning_is_passed_on_and_the_run_goes_on() {
    check(script(), &[Signal(SIGUSR2), exit(0, 0), exit(1, 0)], (Status::Succeeded, 0), &[SIGUSR2]);
}

#[test]
fn a_stop_is_passed_on_once_and_then_the_grace_runs_out() {
    for (signal, passed) in [(SIGTERM, SIGTERM), (SIGHUP, SIGTERM), (SIGINT, SIGINT), (SIGQUIT, SIGQUIT)] {
        let inputs = [Signal(signal), Signal(SIGTERM), exit(0, 0), Timeout, Timeout];
        check(script(), &inputs, (Status::Interrupted, 128 + signal as u8), &[passed, 9]);
    }
}

#[test]
fn a_script_that_was_told_to_stop_keeps_its_own_code_and_has_not_failed() {
    check(script(), &[Signal(SIGTERM), exit(0, 75), exit(1, 0)], (Status::Interrupted, 75), &[SIGTERM]);
}

#[test]
fn after_a_failure_scripts_are_asked_to_stop_and_engines_are_killed() {
    let inputs = [exit(0, 7), Signal(SIGINT), exit(1, 143)];
    assert_eq!(check(script(), &inputs, (Status::Failed, 7), &[SIGTERM]).failed_rank, Some(0));
    assert_eq!(check(engine(), &inputs, (Status::Failed, 1), &[9]).failed_rank, Some(0));
}

#[test]
fn a_rank_that_only_lost_another_is_blamed_only_if_no_cause_follows() {
    let lost = Input::Exit { rank: 0, code: 1, log: LOST_PEER };
    assert_eq!(check(script(), &[lost, exit(1, 7)], (Status::Failed, 7), &[]).failed_rank, Some(1));
    let no_cause = [lost, Timeout, exit(1, 143)];
    assert_eq!(check(script(), &no_cause, (Status::Failed, 1), &[SIGTERM]).failed_rank, Some(0));
}

#[test]
fn a_rank_that_vanishes_fails_the_run_unless_it_had_ended() {
    check(script(), &[Vanish(0), exit(1, 0)], (Status::Failed, 1), &[SIGTERM]);
    check(script(), &[exit(0, 0), Vanish(0), exit(1, 0)], (Status::Succeeded, 0), &[]);
}

#[test]
fn engines_say_whether_a_signal_cut_their_training_short() {
    let ending = |signal, code| [Finish(0, signal), exit(0, code), Finish(1, signal), exit(1, code)];
    check(engine(), &ending(Some(SIGTERM), 143), (Status::Interrupted, 143), &[]);
    let too_late = [&[Signal(SIGTERM)], &ending(None, 0)[..]].concat();
    check(engine(), &too_late, (Status::Succeeded, 0), &[SIGTERM]);
}

fn any_input() -> impl Strategy<Value = Input> {
    use prop::sample::select;
    prop_oneof![
        select(&[SIGTERM, SIGHUP, SIGUSR2][..]).prop_map(Signal),
        (0..RANKS, select(&[0, 0, 3][..]), select(&["", LOST_PEER][..]))
            .prop_map(|(rank, code, log)| Input::Exit { rank, code, log }),
        (0..RANKS).prop_map(Vanish),
        Just(Timeout),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_run_that_is_told_to_stop_ends_and_only_clean_exits_succeed(
        inputs in prop::collection::vec(any_input(), 0..6), is_script: bool,
    ) {
        let all = [&inputs[..], &[Signal(SIGTERM), Timeout, Timeout, Timeout]].concat();
        let played = play(if is_script { script() } else { engine() }, &all);
        prop_assert!(played.is_over);
        prop_assert_eq!(played.status == Status::Succeeded, played.exit_code == 0);
        prop_assert!(played.orders.iter().filter(|&&order| order == SIGTERM).count() <= 1);
        let ended_well = |wanted| inputs.iter().any(|it| matches!(*it, Input::Exit { rank, code: 0, .. } if rank == wanted));
        prop_assert!(played.status != Status::Succeeded || (0..RANKS).all(ended_well));
    }
}
