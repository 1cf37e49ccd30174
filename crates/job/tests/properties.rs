//! Each value that a flag takes is printed as text that parses back to the same value.
#![cfg(test)]

use std::fmt::{Debug, Display};
use std::str::FromStr;

use hpurun_job::{Array, Bytes, Cpus, Secret, parse_quantity};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn assert_round_trip<T: FromStr<Err = String> + Display + Debug + PartialEq>(value: T) {
    assert_eq!(value.to_string().parse(), Ok(value));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn printed_values_parse_back(
        memory in "[1-9][0-9]{0,4}(\\.[0-9]{1,3})?(M|Mi|G|Gi|Ti|e7)",
        millis in 1..1_000_000_000_u64,
        (size, parallelism) in (0..5_u32, 0..5_u32),
        secret in "([A-Z]{0,3}=[a-z=]{0,3}/)?[a-z/]{0,3}",
    ) {
        assert_round_trip(memory.parse::<Bytes>().unwrap());
        assert_round_trip(Cpus { millis });
        assert_round_trip(Array { size, parallelism });
        assert_round_trip(secret.parse::<Secret>().unwrap());
    }

    #[test]
    fn a_unit_multiplies_the_number(count in 0..1_000_000_u64, power in 1..=3_u32) {
        let (binary, decimal) = [("Ki", "k"), ("Mi", "M"), ("Gi", "G")][power as usize - 1];
        prop_assert_eq!(parse_quantity(&format!("{count}{binary}")), Some((count * 1024_u64.pow(power)) as f64));
        prop_assert_eq!(parse_quantity(&format!("{count}{decimal}")), Some((count * 1000_u64.pow(power)) as f64));
        prop_assert_eq!(parse_quantity(&format!("{count}m")), Some(count as f64 / 1000.0));
    }

    #[test]
    fn text_without_a_digit_is_not_a_quantity(text in "[^0-9]{0,6}") {
        prop_assert_eq!(parse_quantity(&text), None);
    }
}
