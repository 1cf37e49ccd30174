use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn study(scaling: Scaling, target_accuracy: Option<f64>, sizes: Vec<(u32, Vec<Sample>)>) -> Study {
    let mut study = Study::new(
        Workload { command: vec!["train".into()], scaling, given_scaling: None, target_accuracy },
        &[],
        1,
        0.7,
    );
    study.points = sizes.into_iter().map(|(cards, samples)| Point::new(cards, samples, None)).collect();
    study.conclude();
    study
}

fn at(images_per_second: f64) -> Sample {
    Sample { images_per_second: Some(images_per_second), wall_seconds: 900.0, ..Sample::default() }
}

fn efficiencies(study: &Study) -> Vec<Option<f64>> {
    study.points.iter().map(|point| point.efficiency).collect()
}

#[test]
fn the_advice_is_the_fastest_efficient_size_and_names_what_holds_the_next_back() {
    let stalled = Sample { communication_share: Some(0.45), data_share: Some(0.12), ..at(800.0) };
    let sizes = vec![(1, vec![at(90.0), at(500.0), at(100.0)]), (8, vec![at(720.0)]), (16, vec![stalled])];
    let study = study(Scaling::Weak, None, sizes);
    assert_eq!(study.points[0].images_per_second, Some(Spread { median: 100.0, min: 90.0, max: 500.0 }));
    assert_eq!(efficiencies(&study), [Some(1.0), Some(0.9), Some(0.5)]);
    assert_eq!(study.points[1].card_hours, Some(2.0));
    let advice = study.advice.unwrap();
    assert_eq!(advice.cards, 8);
    assert_eq!(
        advice.reasons,
        [
            "8 cards are 7.20 times as fast as 1 card, at 90% efficiency.",
            "16 cards are 8.00 times as fast as 1 card, at 50% efficiency, under the limit of 70%: \
             communication takes 45% of a step."
        ]
    );
}

#[test]
fn an_efficiency_far_over_the_ideal_is_doubted() {
    let doubted = |speed| {
        let study = study(Scaling::Weak, None, vec![(1, vec![at(100.0)]), (8, vec![at(speed)])]);
        study
            .advice
            .is_some_and(|advice| advice.reasons.iter().any(|reason| reason.contains("measure again")))
    };
    assert_eq!([doubted(840.0), doubted(1600.0)], [false, true]);
}

#[test]
fn a_size_that_misses_the_target_is_not_advised_however_fast() {
    let reaching = |speed, seconds| vec![Sample { seconds_to_target: seconds, ..at(speed) }];
    let sizes =
        vec![(1, reaching(100.0, Some(80.0))), (2, reaching(190.0, Some(50.0))), (4, reaching(390.0, None))];
    let advice = study(Scaling::Weak, Some(0.98), sizes).advice.unwrap();
    assert_eq!(advice.cards, 2);
    assert!(advice.reasons[2].ends_with("but do not reach the target accuracy."), "{advice:?}");
}

#[test]
fn wall_time_is_read_by_the_kind_of_scaling() {
    let taking = |wall_seconds| vec![Sample { wall_seconds, ..Sample::default() }];
    let sizes = || vec![(2, taking(8.0)), (8, taking(8.0))];
    assert_eq!(efficiencies(&study(Scaling::Weak, None, sizes())), [Some(1.0), Some(1.0)]);
    assert_eq!(efficiencies(&study(Scaling::Strong, None, sizes())), [Some(1.0), Some(0.25)]);
    // Throughputs and times cannot be divided by each other.
    let mixed = study(Scaling::Strong, None, vec![(1, vec![at(5.0)]), (2, taking(450.0))]);
    assert_eq!((mixed.measure, mixed.points[1].speedup), (Measure::WallTime, Some(2.0)));
}

#[test]
fn the_examples_in_a_step_tell_weak_scaling_from_strong() {
    let observed = |steps: [u64; 3]| {
        let size = |(cards, examples)| (cards, vec![Sample { examples_per_step: Some(examples), ..at(1.0) }]);
        study(Scaling::Strong, None, [1, 8, 16].into_iter().zip(steps).map(size).collect()).observed_scaling()
    };
    assert_eq!([[32, 256, 512], [1, 8, 16]].map(observed), [Some(Scaling::Weak); 2]);
    assert_eq!([[512, 512, 512], [100, 96, 96]].map(observed), [Some(Scaling::Strong); 2]);
    assert_eq!(observed([64, 128, 256]), None);
}

#[test]
fn a_size_without_runs_has_no_figures_and_one_size_gives_no_advice() {
    let study = study(Scaling::Weak, None, vec![(1, vec![]), (8, vec![at(1.0)])]);
    assert_eq!(efficiencies(&study), [None, Some(1.0)]);
    assert_eq!((study.status, study.advice), (Status::Interrupted, None));
}

#[test]
fn the_last_throughput_counts_and_a_bad_one_is_named() {
    let read = |log: &str| runs::reported_throughput(log.as_bytes());
    let log = b"HPURUN_THROUGHPUT=inf\n\xff\nINFO HPURUN_THROUGHPUT= 2.5e3 a second\r\ndone\n";
    assert_eq!((runs::reported_throughput(&log[..]), read("done")), (Ok(Some(2500.0)), Ok(None)));
    for line in ["done, HPURUN_THROUGHPUT=12.5, loss=0.1", r#"{"message": "HPURUN_THROUGHPUT=12.5"}"#] {
        assert_eq!(read(line), Ok(Some(12.5)), "{line}");
    }
    for value in ["1,900", "1 900.5", "nan", "inf", "0", "-4", "tensor(100.)", "1.9k", ""] {
        let error = read(&format!("HPURUN_THROUGHPUT=1\nHPURUN_THROUGHPUT={value}\n")).unwrap_err();
        assert!(error.message.contains(&format!("HPURUN_THROUGHPUT={value}, which")), "{error}");
    }
}

#[test]
fn runs_that_cannot_show_scaling_give_figures_and_no_advice() {
    let taking = |wall_seconds| Sample { wall_seconds, ..Sample::default() };
    let of_script = |digest: &str| Sample { script_sha256: Some(digest.into()), ..at(100.0) };
    for (first, second, why) in [
        (taking(30.0), taking(15.0), None),
        (taking(30.0), taking(0.001), Some("too short")),
        (at(100.0), Sample { timed_seconds: Some(0.2), ..at(200.0) }, Some("too short")),
        (at(100.0), Sample { labels: vec![Label::Emulated], ..at(200.0) }, Some("EMULATED")),
        (of_script("a"), of_script("a"), None),
        (of_script("a"), of_script("b"), Some("script changed")),
    ] {
        let study = study(Scaling::Strong, None, vec![(1, vec![first]), (2, vec![second])]);
        assert_eq!((study.points[1].speedup.is_some(), study.advice.is_some()), (true, why.is_none()));
        assert!(study.no_advice.unwrap_or_default().contains(why.unwrap_or_default()), "{why:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_efficient_size_is_faster_than_the_advised(speeds in prop::collection::btree_map(1..64u32, 1.0..1e4, 2..6)) {
        let study = study(Scaling::Weak, None, speeds.iter().map(|(&cards, &speed)| (cards, vec![at(speed)])).collect());
        let advised = study.advice.as_ref().unwrap().cards;
        let efficient: Vec<_> = study.points.iter().filter(|point| point.efficiency >= Some(0.7)).collect();
        prop_assert!(efficient.iter().any(|point| point.cards == advised));
        prop_assert!(efficient.iter().all(|point| speeds[&point.cards] <= speeds[&advised]));
    }
}
