//! Lengths of time, as every flag, variable and site profile takes them.

use std::time::Duration;

/// Kubernetes counts seconds in 32 bits.
const LONGEST: Duration = Duration::from_secs(1 << 30);
const EXAMPLES: &str = "45s, 90m, 2h30m, 1d or 02:30:00";

/// Reads `90m`, `2h30m` or `1d`, Slurm's `HH:MM:SS` and `D-HH:MM:SS`, or a number of seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let mut words = text.split(|letter: char| !letter.is_alphabetic());
    // To humantime, `M` is months, and `1 30m` is 130 minutes.
    if words.any(|unit| unit == "M") {
        return Err(format!(
            "{text:?} could be minutes or months; for minutes, write {}",
            text.to_lowercase()
        ));
    }
    let pieces: Vec<_> = text.split_whitespace().collect();
    let is_digit = |letter: char| letter.is_ascii_digit();
    let is_split = pieces.windows(2).any(|pair| pair[0].ends_with(is_digit) && pair[1].starts_with(is_digit));
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let spelled = match clock.split(':').collect::<Vec<_>>()[..] {
        [hours, minutes, seconds] => format!("{days}d {hours}h {minutes}m {seconds}s"),
        _ => text.to_lowercase(),
    };
    let time = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&spelled).ok(),
    };
    time.filter(|time| *time < LONGEST && !is_split)
        .ok_or_else(|| format!("{text:?} is not a time such as {EXAMPLES}"))
}

/// As [`parse_duration`], for a job's time limit or how long it is kept. These need a unit, since Slurm would take
/// a bare number for minutes and Kubernetes for seconds.
pub fn parse_time_limit(text: &str) -> Result<Duration, String> {
    let time = parse_duration(text)?;
    if !time.is_zero() && text.trim().parse::<f64>().is_ok() {
        return Err(format!("{text:?} has no unit; write a time such as {EXAMPLES}"));
    }
    if time.subsec_nanos() != 0 {
        return Err(format!("{text:?} is not a whole number of seconds; write a time such as {EXAMPLES}"));
    }
    Ok(time)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn times_are_read_as_people_write_them() {
        for text in ["2h30m", "2H 30min", "150m", "2.5h", "02:30:00", "0-2:30:00", "9000", " 9000s\r"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(9000)), "{text}");
        }
        assert_eq!(parse_time_limit("1-00:00:01"), Ok(Duration::from_secs(86401)));
        assert_eq!(parse_duration("0.5"), Ok(Duration::from_millis(500)));
    }

    #[test]
    fn what_has_two_readings_is_refused() {
        for text in ["5M", "1H30M", "10:00", "1-12", "1 30m", "1h30", "-1h", "-1", "nan", "inf", "999y", ""] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
        assert!(parse_duration("5M").unwrap_err().ends_with("write 5m"));
        assert!(["90", "500ms"].iter().all(|text| parse_time_limit(text).is_err()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_spelling_of_a_time_reads_the_same(days in 0..99u64, hours in 0..24u64, minutes in 0..60u64, seconds in 0..60u64) {
            let total = ((days * 24 + hours) * 60 + minutes) * 60 + seconds;
            for text in [
                format!("{days}d{hours}h{minutes}m{seconds}s"),
                format!("{days}-{hours:02}:{minutes:02}:{seconds:02}"),
                total.to_string(),
            ] {
                prop_assert_eq!(parse_duration(&text), Ok(Duration::from_secs(total)));
            }
        }

        #[test]
        fn no_text_gives_a_time_beyond_the_limit(text in "[-0-9:.eE dhmsMy]{0,30}") {
            prop_assert!(parse_duration(&text).ok() < Some(LONGEST));
        }
    }
}
