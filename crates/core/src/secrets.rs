//! Keeping tokens and passwords out of what hpurun records or shows.
//!
//! A secret is known by its name (`--token`, `WANDB_API_KEY`), by its shape (`hf_...`), or by its place in a URL.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::sync::{LazyLock, OnceLock};

use regex_lite::{Captures, Regex};

/// What stands in a secret's place.
pub const MASK: &str = "***";
/// A shorter value is masked in its command only. Elsewhere it would match ordinary text.
const SHORTEST_SEARCHED: usize = 6;
/// Before `token`, these words name a part of a text, as in `--eos-token`.
const OF_A_TOKENIZER: [&str; 15] = [
    "bos",
    "cls",
    "end",
    "eos",
    "image",
    "initializer",
    "mask",
    "max",
    "pad",
    "per",
    "placeholder",
    "sep",
    "start",
    "stop",
    "unk",
];

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the tests compile every pattern")
}

/// A service's prefix and then a random part, or the credentials in a URL.
static SHAPES: LazyLock<Regex> = LazyLock::new(|| {
    pattern(concat!(
        r"\b(?:hf_|gh[pousr]_|sk-|AKIA)[A-Za-z0-9]{16,}|\b(?:github_pat_|glpat-|sk-proj-|sk-ant-|xox[abp]-|wandb_v1_)[\w-]{16,}",
        r#"|(://)(?:[^/\s@'"]*:[^/\s'"]+|[\w-]{20,})(@)"#,
        r#"|(?i)([?&](?:[\w-]*(?:token|secret|password|signature)|sig|(?:api_?)?key)=|\bbearer )[^&\s'"]{6,}"#,
    ))
});
/// `--name value`, `name=value` or `"name": "value"`, in a word that is itself a command line or a document.
static INNER_SETTING: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r#"(?:--([\w.-]+)\s+|([\w.-]+)(?:=|["']:\s*))("[^"]*"|'[^']*'|[^-\s'"][^\s'",;]*)"#)
});
/// The secrets that this process was given, longest first.
static KNOWN: OnceLock<Vec<String>> = OnceLock::new();

/// Whether a flag, variable or setting with this name and value holds a secret.
pub fn is_secret(name: &str, value: &str) -> bool {
    let name = name.to_lowercase();
    let mut words = name.rsplit(|letter: char| !letter.is_alphanumeric());
    let (last, before) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    let is_switch = ["", "true", "false", "none"].contains(&value.to_lowercase().as_str());
    let is_elsewhere = ["./", "~/", "$"].iter().any(|start| value.starts_with(start));
    let endings = ["password", "passwd", "passphrase", "secret", "apikey", "credential", "token"];
    match last {
        _ if is_switch || is_elsewhere => false,
        "token" => !OF_A_TOKENIZER.contains(&before),
        // `--label-key label` names a column, and a key to a service looks random.
        "key" => {
            ["api", "access", "secret", "private", "auth", "wandb"].contains(&before)
                || (value.len() >= 12
                    && !value.starts_with('/')
                    && value.contains(|c: char| c.is_ascii_digit()))
        }
        _ => endings.iter().any(|ending| last.ends_with(ending)),
    }
}

/// Whether a text has a token in it. `f"Bearer {token}"` and `${TOKEN}` only say where one goes.
pub fn has_secret_shape(text: &str) -> bool {
    SHAPES.find_iter(text).any(|found| !found.as_str().contains(['{', '$', '%', '<']))
}

/// Whether a variable is a secret, or has one in its value.
pub fn holds_secret(name: &str, value: &str) -> bool {
    is_secret(name, value) || mask(value) != value
}

/// A command line with its secrets masked.
pub fn mask_command(words: &[String]) -> Vec<String> {
    replace_in_command(words, &mut |_| {}).iter().map(|word| mask(word).into_owned()).collect()
}

fn replace_in_command(words: &[String], found: &mut dyn FnMut(&str)) -> Vec<String> {
    let mut masked = Vec::new();
    let mut flag = "";
    for word in words {
        let setting = word.split_once('=').filter(|(name, _)| !name.contains(char::is_whitespace));
        masked.push(if !word.starts_with("--") && is_secret(flag, word) {
            found(word);
            MASK.to_owned()
        } else if let Some((name, value)) = setting.filter(|(name, value)| is_secret(name, value)) {
            found(value);
            format!("{name}={MASK}")
        } else {
            let (head, rest) = word.split_at(setting.map_or(0, |(name, _)| name.len() + 1));
            format!("{head}{}", replace_inner_settings(rest, found))
        });
        flag = if word.starts_with('-') && setting.is_none() { word } else { "" };
    }
    masked
}

fn replace_inner_settings<'a>(text: &'a str, found: &mut dyn FnMut(&str)) -> Cow<'a, str> {
    INNER_SETTING.replace_all(text, |parts: &Captures<'_>| {
        let name = parts.get(1).or(parts.get(2)).map_or("", |name| name.as_str());
        let value = parts[3].trim_matches(['"', '\'']);
        if !is_secret(name, value) {
            return parts[0].to_owned();
        }
        found(value);
        let before = &parts[0][..parts[0].len() - parts[3].len()];
        format!("{before}{}", parts[3].replacen(value, MASK, 1))
    })
}

/// The secrets in a command line and in variables that are long enough to search for, longest first.
pub fn find(words: &[String], variables: impl IntoIterator<Item = (String, String)>) -> Vec<String> {
    let mut values = Vec::new();
    replace_in_command(words, &mut |value| values.push(value.to_owned()));
    values
        .extend(words.iter().flat_map(|word| SHAPES.find_iter(word)).map(|found| found.as_str().to_owned()));
    values
        .extend(variables.into_iter().filter(|(name, value)| is_secret(name, value)).map(|(_, value)| value));
    values.retain(|value| value.len() >= SHORTEST_SEARCHED);
    values.sort_by_key(|value| Reverse(value.len()));
    values
}

/// Tells [`mask`] this process's secrets. Call it once, before anything is shown.
pub fn remember(values: Vec<String>) {
    KNOWN.get_or_init(|| values);
}

pub fn known() -> &'static [String] {
    KNOWN.get().map_or(&[], Vec::as_slice)
}

/// Any text, without this process's secrets and without what has the shape of one.
pub fn mask(text: &str) -> Cow<'_, str> {
    let by_shape = SHAPES.replace_all(text, format!("${{1}}${{3}}{MASK}${{2}}"));
    known().iter().fold(by_shape, |text, secret| match text.contains(secret.as_str()) {
        true => text.replace(secret, MASK).into(),
        false => text,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn words(line: &str) -> Vec<String> {
        line.split('|').map(str::to_owned).collect()
    }

    #[test]
    fn a_secret_is_known_by_its_name_its_shape_or_its_place() {
        for (line, masked) in [
            ("--token|abc|--epochs|3", "--token|***|--epochs|3"),
            ("--hub_token=a b|--API-KEY|x", "--hub_token=***|--API-KEY|***"),
            ("env|DB_PASSWORD=x|wandb.api_key=y", "env|DB_PASSWORD=***|wandb.api_key=***"),
            ("--key|0123456789abcdef", "--key|***"),
            ("-t|hf_abcdefghijklmnopqrstuvwxyz", "-t|***"),
            ("-c|python a.py --fast --token 'a b' -n 2", "-c|python a.py --fast --token '***' -n 2"),
            ("-c|A=1 HF_TOKEN=abc python a.py", "-c|A=1 HF_TOKEN=*** python a.py"),
            ("--env=HF_TOKEN=abc", "--env=HF_TOKEN=***"),
            (r#"--hub={"token": "abc", "n": 1}"#, r#"--hub={"token": "***", "n": 1}"#),
            ("--mirror=https://me:p@ss@example.org/a", "--mirror=https://***@example.org/a"),
            (
                "https://example.org/a?v=1&X-Amz-Signature=0a1b2c3d",
                "https://example.org/a?v=1&X-Amz-Signature=***",
            ),
        ] {
            assert_eq!(mask_command(&words(line)), words(masked));
        }
    }

    #[test]
    fn ordinary_settings_stay() {
        for line in [
            "--eos_token|</s>|--pad-token=<pad>|--max-tokens|512|--tokenizer|gpt2",
            "--label-key|label|--token-file|/a/b|--use_auth_token|True|--use-token|--epochs|3",
            "hf_trainer.py|--model=hf_internal_testing_tiny_model|https://example.org:8080/a@b",
        ] {
            assert_eq!(mask_command(&words(line)), words(line));
        }
        let variables = [("PWD", "/home/demo"), ("HF_HOME", "/cache/hf"), ("HF_TOKEN", "abcdefgh")];
        assert_eq!(find(&[], variables.map(|(name, value)| (name.into(), value.into()))), ["abcdefgh"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_token_is_masked_among_any_words_and_masking_twice_changes_nothing(
            others in prop::collection::vec(r#"(--)?(token|key|é|[a-c =:'"/@-]){0,6}"#, 0..5),
            token in "[A-Z0-9]{8,20}",
        ) {
            let line = [others.clone(), vec!["--token".into(), token.clone()], others].concat();
            let masked = mask_command(&line);
            prop_assert!(!masked.concat().contains(&token) && find(&line, []).contains(&token));
            prop_assert_eq!(mask_command(&masked), masked);
        }
    }
}
