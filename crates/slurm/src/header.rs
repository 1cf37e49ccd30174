//! The `#SBATCH` lines, read as sbatch reads them: split into one list of words, which then goes to getopt.

use crate::notes::Notes;

/// sbatch's options, with `=` after one that needs a value and `?` after one that may have one attached.
const OPTIONS: &str = "account= acctg-freq= array= batch= bb= bbf= begin= chdir= cluster-constraint= clusters= comment= \
    consolidate-segments constraint= container= container-id= contiguous core-spec= cores-per-socket= cpu-freq= \
    cpus-per-gpu= cpus-per-task= deadline= delay-boot= dependency= distribution= error= exclude= exclusive? export= \
    export-file= extra= extra-node-info= get-user-env? gid= gpu-bind= gpu-freq= gpus= gpus-per-node= gpus-per-socket= \
    gpus-per-task= gres= gres-flags= hint= hold ignore-pbs input= job-name= kill-on-invalid-dep= licenses= mail-type= \
    mail-user= mcs-label= mem= mem-bind= mem-per-cpu= mem-per-gpu= mincpus= network= nice? no-kill? no-requeue \
    nodefile= nodelist= nodes= ntasks= ntasks-per-core= ntasks-per-gpu= ntasks-per-node= ntasks-per-socket= \
    oom-kill-step? open-mode= output= overcommit oversubscribe parsable partition= power= prefer= priority= profile= \
    propagate? qos= quiet reboot requeue? reservation= resv-ports? segment= signal= sockets-per-node= spread-job \
    stepmgr switches= test-only thread-spec= threads-per-core= time= time-min= tmp= tres-bind= tres-per-task= uid= \
    use-min-nodes verbose wait wait-all-nodes= wckey= wrap=";
const ALIASES: &str = "A:account a:array B:extra-node-info b:begin C:constraint c:cpus-per-task D:chdir d:dependency \
    e:error F:nodefile G:gpus H:hold i:input J:job-name k:no-kill L:licenses M:clusters m:distribution N:nodes n:ntasks \
    O:overcommit o:output p:partition Q:quiet q:qos S:core-spec s:oversubscribe t:time v:verbose W:wait w:nodelist \
    x:exclude cluster:clusters tasks-per-node:ntasks-per-node workdir:chdir";

/// One option, by its full long name.
#[derive(Clone, Debug)]
pub struct Directive {
    pub name: &'static str,
    pub value: String,
    pub line: usize,
}

/// The options that nothing has dealt with yet, in order.
#[derive(Default)]
pub struct Header {
    pub directives: Vec<Directive>,
    /// The options on the `#!` line, such as `-e`.
    pub shell_options: Vec<String>,
}

impl Header {
    pub fn read(text: &str, notes: &mut Notes) -> Self {
        let mut header = Self::default();
        let (mut words, mut first_command) = (Vec::new(), None);
        for (line, content) in (1..).zip(text.lines()) {
            let trimmed = content.trim_start();
            match (content.strip_prefix("#SBATCH"), first_command) {
                (Some(rest), None) => match split(rest) {
                    Some(found) => words.extend(found.into_iter().map(|word| (word, line))),
                    None => {
                        let fix = "close it on the same line";
                        notes.error("bad-directive", line, "a quote is not closed", fix)
                    }
                },
                (Some(_), Some(command)) => {
                    let message = format!(
                        "this directive is ignored, as in Slurm, because it comes after the first command (line {command})"
                    );
                    notes.warning("ignored-directive", line, message, "to use it, move it above that line");
                }
                _ if trimmed.starts_with("#SBATCH") => {
                    let message = "this directive is ignored, as in Slurm, because it is indented";
                    let fix = "to use it, remove the spaces before it";
                    notes.warning("ignored-directive", line, message, fix);
                }
                _ if line == 1 && content.starts_with("#!") => header.read_interpreter(content, notes),
                _ if trimmed.is_empty() || trimmed.starts_with('#') => {}
                _ => first_command = first_command.or(Some(line)),
            }
        }
        header.read_options(words, notes);
        header
    }

    fn read_interpreter(&mut self, line: &str, notes: &mut Notes) {
        let mut words =
            line[2..].split_whitespace().skip_while(|word| word.ends_with("/env") || *word == "-S");
        let shell = words.next().unwrap_or("sh");
        if !["bash", "sh", "dash", "zsh", "ksh"].contains(&shell.rsplit('/').next().unwrap_or(shell)) {
            let fix = "write a Bash script with the same header that starts this file, or use `hpurun submit -- run FILE`";
            let message = format!("the file is run by {shell}, and only Bash can be converted");
            notes.error("not-bash", 1, message, fix);
        }
        let letters: String = words
            .filter(|word| !word.starts_with("--") && word.starts_with('-'))
            .flat_map(str::chars)
            .filter(|letter| "eux".contains(*letter))
            .collect();
        self.shell_options.extend((!letters.is_empty()).then(|| format!("-{letters}")));
    }

    fn read_options(&mut self, words: Vec<(String, usize)>, notes: &mut Notes) {
        let mut words = words.into_iter().peekable();
        while let Some((word, line)) = words.next() {
            if ["hetjob", "packjob", ":"].contains(&word.to_lowercase().as_str()) {
                let fix = "put each component in a separate file";
                return notes.error("unsupported", line, "a heterogeneous job cannot be converted", fix);
            }
            let (written, mut attached) = match (word.strip_prefix("--"), word.strip_prefix('-')) {
                (Some(long), _) => {
                    long.split_once('=').map_or((long, None), |(name, value)| (name, Some(value)))
                }
                (_, Some(short)) if !short.is_empty() => {
                    let (letter, rest) = short.split_at(short.chars().next().map_or(0, char::len_utf8));
                    (letter, Some(rest).filter(|rest| !rest.is_empty()))
                }
                _ => {
                    let fix = "remove spaces around `=`, quote a value that contains spaces, and start a comment with `#`";
                    let message = format!("`{word}` is not an option, so sbatch would reject the file");
                    notes.error("bad-directive", line, message, fix);
                    continue;
                }
            };
            let Some(mut option) = look_up(written, word.starts_with("--"), line, notes) else {
                words.next_if(|(next, _)| attached.is_none() && !next.starts_with('-'));
                continue;
            };
            // Letters that take no value can share a dash.
            while let Some(rest) =
                attached.filter(|_| !word.starts_with("--") && !option.ends_with(['=', '?']))
            {
                let (letter, rest) = rest.split_at(rest.chars().next().map_or(0, char::len_utf8));
                let Some(next) = look_up(letter, false, line, notes) else { break };
                self.directives.push(Directive { name: option, value: String::new(), line });
                (option, attached) = (next, Some(rest).filter(|rest| !rest.is_empty()));
            }
            let name = option.trim_end_matches(['=', '?']);
            let value = match attached {
                None if option.ends_with('=') => {
                    words.next_if(|(next, _)| !next.starts_with("--")).map(|(value, _)| value)
                }
                _ => Some(attached.unwrap_or_default().to_owned()),
            };
            match value {
                Some(value) => self.directives.push(Directive { name, value, line }),
                None => {
                    let fix = format!("write --{name}=VALUE");
                    notes.error("bad-directive", line, format!("--{name} has no value"), fix)
                }
            }
        }
    }

    /// Removes all of these options, and returns the one that counts: the last.
    pub fn take_last(&mut self, names: &[&str]) -> Option<Directive> {
        self.directives.extract_if(.., |directive| names.contains(&directive.name)).last()
    }

    pub fn take(&mut self, name: &str) -> Option<Directive> {
        self.take_last(&[name])
    }

    /// Takes an option and reads its value. `example` is shown if that fails.
    pub fn parse<T>(
        &mut self,
        name: &str,
        read: impl Fn(&str) -> Option<T>,
        example: &str,
        notes: &mut Notes,
    ) -> Option<(T, usize)> {
        self.take(name)?.parse(read, example, notes)
    }
}

impl Directive {
    pub fn parse<T>(
        &self,
        read: impl Fn(&str) -> Option<T>,
        example: &str,
        notes: &mut Notes,
    ) -> Option<(T, usize)> {
        let Self { name, value, line } = self;
        let parsed = read(value);
        if parsed.is_none() {
            let hint =
                if value.contains('$') { "; Slurm does not expand variables in #SBATCH lines" } else { "" };
            let fix = format!("write it like --{name}={example}");
            notes.error("bad-directive", *line, format!("invalid value `{value}` for --{name}{hint}"), fix);
        }
        Some((parsed?, *line))
    }
}

/// Finds an entry of [`OPTIONS`] by letter, by name, or by a unique prefix.
fn look_up(written: &str, long: bool, line: usize, notes: &mut Notes) -> Option<&'static str> {
    let bare = |option: &'static str| option.trim_end_matches(['=', '?']);
    let aliases = ALIASES.split(' ').filter_map(|pair| pair.split_once(':'));
    let mut spellings = Vec::from_iter(OPTIONS.split(' ').map(bare).map(|name| (name, name)).chain(aliases));
    spellings.retain(|(spelling, _)| long == (spelling.len() > 1) && spelling.starts_with(written));
    if let Some(exact) = spellings.iter().find(|(spelling, _)| *spelling == written) {
        spellings = vec![*exact];
    }
    let is_meant = |option: &&'static str| spellings.iter().any(|(_, name)| *name == bare(option));
    let matches = Vec::from_iter(OPTIONS.split(' ').filter(is_meant));
    if let [option] = matches[..] {
        return Some(option);
    }
    let near = OPTIONS
        .split(' ')
        .map(bare)
        .find(|option| written.len() < 40 && strsim::osa_distance(written, option) <= 1 + written.len() / 8);
    let shown = format!("{}{written}", if long { "--" } else { "-" });
    match (matches.as_slice(), near) {
        ([first, second, ..], _) => {
            let message = format!("{shown} could be --{} or --{}", bare(first), bare(second));
            notes.error("bad-directive", line, message, "write the full option name");
        }
        (_, Some(near)) => {
            let fix = format!("write --{near}");
            notes.error("bad-directive", line, format!("sbatch has no option {shown}"), fix)
        }
        _ if written.starts_with("container") => {
            let fix = "the job runs in the site's image; use --image and --mount to change it";
            notes.warning("not-translated", line, format!("{shown} is dropped"), fix);
        }
        _ => {
            let message = format!("{shown} is dropped: it is not a standard sbatch option");
            let fix = "if it belongs to a Slurm plugin, ask the cluster's administrators for an equivalent";
            notes.warning("not-translated", line, message, fix);
        }
    }
    None
}

/// Unlike in a shell, `#` starts a comment in the middle of a word too, and `\` escapes inside any quotes.
fn split(line: &str) -> Option<Vec<String>> {
    let (mut words, mut word, mut quote) = (Vec::new(), String::new(), None);
    let mut rest = line.chars();
    while let Some(next) = rest.next() {
        match (next, quote) {
            ('\\', _) => word.extend(rest.next()),
            ('"' | '\'', None) => quote = Some(next),
            (_, Some(open)) if next == open => quote = None,
            ('#', None) => break,
            (_, None) if next.is_whitespace() => words.push(std::mem::take(&mut word)),
            _ => word.push(next),
        }
    }
    words.push(word);
    words.retain(|word| !word.is_empty());
    quote.is_none().then_some(words)
}
