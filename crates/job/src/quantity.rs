//! Amounts of memory and CPU, read and written as Kubernetes does.

use std::fmt;
use std::str::FromStr;

use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Bytes(pub u64);

impl Bytes {
    pub const fn mib(count: u64) -> Self {
        Self(count << 20)
    }

    pub const fn gib(count: u64) -> Self {
        Self(count << 30)
    }

    /// The fraction `part / whole` of this amount, rounded down to whole Gi or Mi.
    #[must_use]
    pub fn share(self, part: u32, whole: u32) -> Self {
        let exact = (u128::from(self.0) * u128::from(part) / u128::from(whole)) as u64;
        let unit = if exact >= Self::gib(8).0 { Self::gib(1) } else { Self::mib(1) };
        if part == whole { self } else { Self((exact / unit.0).max(1) * unit.0) }
    }
}

impl FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // The lower bound catches a forgotten unit, and `m`, which means thousandths.
        parse_quantity(text)
            .filter(|bytes| (1e6..1e18).contains(bytes))
            .map(|bytes| Self(bytes.round() as u64))
            .ok_or_else(|| format!("{text:?} is not an amount of memory such as 64Gi, 500Mi or 32G"))
    }
}

impl TryFrom<String> for Bytes {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(1 << 30, "Gi"), (1 << 20, "Mi"), (1_000_000_000, "G"), (1_000_000, "M")];
        let (size, unit) =
            units.into_iter().find(|(size, _)| self.0.is_multiple_of(*size)).unwrap_or((1, ""));
        write!(formatter, "{}{unit}", self.0 / size)
    }
}

/// A number of logical CPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "f64")]
pub struct Cpus {
    pub millis: u64,
}

impl Cpus {
    pub const fn whole(count: u64) -> Self {
        Self { millis: count.saturating_mul(1000) }
    }

    /// The fraction `part / whole` of this number, rounded down to whole CPUs if it is at least 1.
    #[must_use]
    pub fn share(self, part: u32, whole: u32) -> Self {
        let exact = self.millis * u64::from(part) / u64::from(whole);
        if part == whole || exact < 1000 { Self { millis: exact.max(1) } } else { Self::whole(exact / 1000) }
    }
}

impl TryFrom<f64> for Cpus {
    type Error = String;

    fn try_from(count: f64) -> Result<Self, String> {
        (0.001..1e6)
            .contains(&count)
            .then(|| Self { millis: (count * 1000.0).round() as u64 })
            .ok_or_else(|| format!("{count} is not a number of CPUs such as 12 or 0.5"))
    }
}

impl FromStr for Cpus {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_quantity(text)
            .ok_or_else(|| format!("{text:?} is not a number of CPUs such as 12 or 0.5"))?
            .try_into()
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.millis % 1000 {
            0 => write!(formatter, "{}", self.millis / 1000),
            _ => write!(formatter, "{}m", self.millis),
        }
    }
}

/// The value of a Kubernetes quantity such as `500m`, `32Gi` or `1e9`.
pub fn parse_quantity(text: &str) -> Option<f64> {
    let (number, suffix) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && !"+-.".contains(c)).unwrap_or(text.len()));
    let power =
        |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix).map(|power| power as i32);
    let binary = power(&["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]).map(|power| 1024_f64.powi(power));
    let decimal = power(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]).map(|power| 3 * (power - 3));
    let exponent = decimal.or_else(|| suffix.strip_prefix(['e', 'E'])?.parse().ok());
    match binary {
        Some(scale) => Some(number.parse::<f64>().ok()? * scale),
        // Parsed as one number, so that `100m` and `0.1` are equal.
        None => format!("{number}e{}", exponent?).parse().ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_keep_their_spelling() {
        for text in ["409Gi", "95000Mi", "368G", "500M"] {
            assert_eq!(text.parse::<Bytes>().unwrap().to_string(), text);
        }
        assert_eq!("1.5Gi".parse(), Ok(Bytes::mib(1536)));
        assert_eq!("0.5".parse::<Cpus>().unwrap().to_string(), "500m");
        assert_eq!("2000m".parse(), Ok(Cpus::whole(2)));
    }

    #[test]
    fn typing_mistakes_are_rejected() {
        for text in
            ["", "Gi", "64", "64m", "64GB", "64gi", "-1Gi", "nan", "1e400", "99999999999999999999999999Ei"]
        {
            assert!(text.parse::<Bytes>().is_err(), "{text}");
        }
        for text in ["0", "-2", "two", "4Gi"] {
            assert!(text.parse::<Cpus>().is_err(), "{text}");
        }
    }

    #[test]
    fn shares_of_a_node_fit_it_together() {
        assert_eq!(Cpus::whole(95).share(1, 8), Cpus::whole(11));
        assert_eq!(Cpus::whole(95).share(8, 8), Cpus::whole(95));
        assert_eq!(Bytes::gib(409).share(4, 8), Bytes::gib(204));
    }
}
