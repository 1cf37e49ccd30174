//! Strings that name a CUDA device, where they are used as one.

use std::ops::Range;

use super::Rule;
use crate::changes::Changes;
use crate::edit::{Edit, insert, keep, replace};
use crate::index::within;
use crate::reach::Devices;
use crate::report::{Report, excerpt};
use crate::script::Script;
use crate::syntax::Node;
use crate::values::option_name;

pub const RULE: Rule = Rule {
    name: "device-name",
    summary: "`\"cuda\"`, `\"cuda:0\"` and `f\"cuda:{rank}\"` where they name a device: in `torch.device`, `.to`, \
              `device=`, `map_location`, variables, defaults and options, but not in an `Enum`",
    example: [
        "device = torch.device(\"cuda\" if torch.cuda.is_available() else \"cpu\")",
        "device = torch.device(DEVICE)",
    ],
    rewrite,
    report,
};

/// An expression that spells a CUDA device.
pub struct Spelling<'a> {
    pub node: Node<'a>,
    /// The code of its GPU number.
    number: Option<Range<usize>>,
}

impl<'a> Spelling<'a> {
    /// The spelling that this string is, or starts.
    pub fn at(string: Node<'a>) -> Option<Self> {
        let content = string.child(1).filter(|content| content.is("string_content"))?;
        let after = content.text().strip_prefix("cuda")?;
        let (parent, starts) = (string.parent(), string.role() == "left");
        let right = || parent.field("right").filter(|right| !right.is("tuple"));
        let (node, number) = match (string.literal().is_some(), after) {
            _ if string.child(0)?.text().contains(['b', 'B']) || parent.is("concatenated_string") => {
                return None;
            }
            (true, "") => return Some(Self { node: string, number: None }),
            (true, ":") if starts && parent.operator() == "+" && parent.parent().operator() != "+" => {
                let right = right()?;
                (parent, right.positional(0).filter(|_| right.callee() == "str").unwrap_or(right).range())
            }
            (true, ":%d" | ":%s" | ":%i") if starts && parent.operator() == "%" => (parent, right()?.range()),
            (true, ":{}" | ":{0}" | ":{:d}") if parent.name() == "format" => {
                let call = parent.call()?;
                (call, call.positional(0)?.range())
            }
            (true, _) => {
                after
                    .strip_prefix(':')
                    .filter(|digits| digits.parse::<u8>().is_ok_and(|n| n.to_string() == *digits))?;
                (string, content.start() + "cuda:".len()..content.end())
            }
            (false, ":") if string.children().count() == 4 => {
                (string, string.child(2)?.field("expression")?.range())
            }
            _ => return None,
        };
        Some(Self { node, number: Some(number) })
    }

    pub fn is_plain(&self) -> bool {
        self.number.is_none()
    }

    /// Replaces `outer`, which holds this spelling.
    fn edits(&self, outer: Node) -> Vec<Edit> {
        match self.number.clone() {
            None => vec![replace(outer.range(), "$DEVICE")],
            Some(number) => keep(outer, "$device_for(", number, ")"),
        }
    }
}

fn rewrite<'a>(script: &Script<'a>, changes: &mut Changes<'_, 'a>) {
    for spelling in script.all("string").filter_map(Spelling::at) {
        let node = spelling.node;
        // As "cpu", an enumeration's member would merge with another.
        let class = Some(node.statement().parent().parent()).filter(|node| node.is("class_definition"));
        if class
            .and_then(|class| class.field("superclasses"))
            .is_some_and(|bases| bases.text().contains("Enum"))
        {
            continue;
        }
        if let Some(choice) = cpu_fallback(script, node, "cpu") {
            changes.make(choice, spelling.edits(choice));
        } else if let Some(call) = node.passed_to().filter(|call| script.path(*call) == "torch.device") {
            let index = call.argument(1, "index").filter(|index| spelling.is_plain() && index.id > node.id);
            let Some(first) = call.arguments().next() else { continue };
            let edits = match index {
                Some(index) => {
                    vec![replace(first.start()..index.start(), "$device_for("), insert(index.end(), ")")]
                }
                None if call.arguments().count() == 1 => spelling.edits(node),
                None => continue,
            };
            changes.make(node, edits);
            if let Some(choice) = cpu_fallback(script, call, "cpu") {
                changes.make(choice, keep(choice, "", call.range(), ""));
            }
        } else if is_destination(script, node) || !spelling.is_plain() && is_given_a_name(node) {
            changes.make(node, spelling.edits(node));
        }
    }
    for option in script.calls("add_argument") {
        let of_device = script.values.is_device_name(option_name(option).unwrap_or(""));
        let (for_cuda, for_gaudi) = if of_device { ("cuda", "hpu") } else { ("nccl", "hccl") };
        let choice =
            |name| option.keyword("choices")?.children().find(|choice| choice.literal() == Some(name));
        if let (Some(cuda), None) = (choice(for_cuda), choice(for_gaudi)) {
            changes.make(cuda, vec![insert(cuda.end(), format!(", \"{for_gaudi}\""))]);
        }
    }
}

/// The whole of `node if torch.cuda.is_available() else "FALLBACK"`, a choice that the prelude now makes.
pub fn cpu_fallback<'a>(script: &Script<'a>, node: Node<'a>, fallback: &str) -> Option<Node<'a>> {
    let choice = node.wrapped().parent();
    let [first, condition, otherwise] = choice.branches()?.map(Node::bare);
    let otherwise =
        otherwise.positional(0).filter(|_| script.path(otherwise) == "torch.device").unwrap_or(otherwise);
    let asks = |call: Node<'a>| {
        call.is("call")
            && matches!(script.path(call), "torch.cuda.is_available" | "torch.distributed.is_nccl_available")
    };
    let both = condition.sides().filter(|_| condition.operator() == "and");
    let available = asks(condition) || both.is_some_and(|(left, right)| asks(left) && asks(right));
    (first == node && available && otherwise.literal() == Some(fallback)).then_some(choice)
}

/// With a number, "cuda" can only be a device, whatever its variable is called.
fn is_given_a_name(node: Node) -> bool {
    node.role() == "right" && node.parent().is("assignment")
}

fn is_destination<'a>(script: &Script<'a>, node: Node<'a>) -> bool {
    let passes_on = |node: &Node| match node.parent().kind() {
        "parenthesized_expression" | "conditional_expression" => true,
        _ => node.parent().operator() == "or",
    };
    let outer = node.lineage().find(|node| !passes_on(node)).unwrap_or(node);
    let call = outer.passed_to();
    let path = call.map_or("", |call| script.path(call));
    let at = |position| call.is_some_and(|call| call.positional(position) == Some(outer));
    // These two have rules of their own, as a name alone does not port them.
    if outer == node && (path.ends_with(".autocast") || path.ends_with(".GradScaler")) {
        return false;
    }
    let mapping = outer.parent().parent();
    let chooses_cpu =
        outer.branches().is_some() && outer.descendants().take(64).any(|side| side.literal() == Some("cpu"));
    let named = script.values.target(node);
    let takes_device_first = within(path, "torch.cuda")
        || call.is_some_and(|call| matches!(call.callee(), "to" | "cuda" | "init_device_mesh"))
        || matches!(
            path,
            "torch.device" | "torch.set_default_device" | "torch.Generator" | "torch.get_device_module"
        );
    let is_mapped_to = outer.role() == "value"
        && mapping.is("dictionary")
        && matches!(script.values.target(mapping), "map_location" | "device_map");
    chooses_cpu
        || at(0) && takes_device_first
        || at(1) && path == "torch.load"
        || script.values.is_device_name(named) && named != "cuda"
        || is_mapped_to
}

fn report<'a>(script: &Script<'a>, report: &mut Report<'_, 'a>) {
    for call in script.prelude.uses("device_for", script.all("identifier")).filter_map(Node::call) {
        if let Some(number) = call.positional(0).filter(|number| number.is("integer") && number.text() != "0")
        {
            let message =
                format!("on a Gaudi, GPU {} becomes the only card that the process can use", number.text());
            let fix = "if the script spreads work over several GPUs, give each its own process";
            report.warning(call, message, fix);
        }
    }
    let numbered_string = script.all("string").filter(|string| {
        let kind = string.child(1).and_then(|part| part.field("expression"));
        kind.is_some_and(|kind| kind.text().to_lowercase().contains("device"))
            && string.child(2).is_some_and(|part| part.text() == ":")
            && string.children().count() == 5
    });
    let numbered_call = script.calls("device").filter(|call| {
        script.path(*call) == "torch.device"
            && call.argument(1, "index").is_some()
            && call.argument(0, "type").is_some_and(|kind| kind.literal().is_none())
    });
    for node in numbered_string.chain(numbered_call).filter(|node| script.reach(*node).has(Devices::HPU)) {
        let message = format!(
            "`{}` may give the HPU a device index, but a process can use only one card",
            excerpt(node.text())
        );
        report.warning(node, message, "omit the index when the device is \"hpu\"");
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::{keeps, reports, rewrites};

    #[test]
    fn every_spelling_of_a_number() {
        for spelling in [
            "f\"cuda:{rank}\"",
            "f\"cuda:{rank:d}\"",
            "\"cuda:%d\" % rank",
            "\"cuda:{}\".format(rank)",
            "\"cuda:\" + str(rank)",
            "\"cuda\", rank",
            "type=\"cuda\", index=rank",
            "f\"cuda:{rank}\" if torch.cuda.is_available() else \"cpu\"",
        ] {
            rewrites(&format!("d = torch.device({spelling})"), "d = torch.device(device_for(rank))");
        }
        rewrites("x.to(\"cuda:0\", non_blocking=True)", "x.to(device_for(0), non_blocking=True)");
    }

    #[test]
    fn every_place_of_a_device() {
        for place in [
            "x.to(@)",
            "torch.zeros(3, device=@)",
            "torch.load(path, map_location=@)",
            "torch.load(path, @)",
            "self.device = @",
            "config = {\"device\": @}",
            "config[\"device\"] = @",
            "target = @\nx.to(target)",
            "seed, device = 1, @",
            "device = args.device or @",
            "where = @ if use_gpu else \"cpu\"",
            "device = os.getenv(\"DEVICE\", @)",
            "parser.add_argument(\"-d\", \"--device\", default=@)",
            "def f(device: str = @): pass",
            "def get_device():\n    return @",
            "def f(model, device): pass\nf(model, @)",
            "class Config:\n    device: str = field(default=@)",
            "torch.set_default_device(@)",
            "init_device_mesh(@, (2,))",
            "where = @ if a else \"mps\" if b else \"cpu\"",
        ] {
            rewrites(&place.replace('@', "\"cuda\""), &place.replace('@', "DEVICE"));
        }
    }

    #[test]
    fn choices_and_maps() {
        rewrites(
            "d = torch.device(\"cuda\") if torch.cuda.is_available() else torch.device(\"cpu\")",
            "d = torch.device(DEVICE)",
        );
        rewrites(
            "p.add_argument('--device', default='cuda', choices=['cuda', 'cpu'])",
            "p.add_argument('--device', default=DEVICE, choices=['cuda', 'hpu', 'cpu'])",
        );
        rewrites(
            "p.add_argument('--backend', default='nccl', choices=['nccl', 'gloo'])",
            "p.add_argument('--backend', default=BACKEND, choices=['nccl', 'hccl', 'gloo'])",
        );
        rewrites("mine = f'cuda:{rank}'", "mine = device_for(rank)");
        rewrites(
            "map_location = {'cuda:0': 'cuda:%d' % rank}",
            "map_location = {'cuda:0': device_for(rank)}",
        );
    }

    #[test]
    fn other_strings_stay() {
        keeps("print(\"cuda\")  # x.cuda()\nhelp = \"use cuda\"\nlanguage = \"cuda\"\ndevice = b\"cuda\"");
        reports("class Kind(str, Enum):\n    CPU = 'cpu'\n    CUDA = 'cuda'", &["3 warning cuda-left"]);
        reports("launch(\"cuda:0\")", &["1 warning cuda-left"]);
    }

    #[test]
    fn a_second_card_is_reported() {
        reports("a.to(\"cuda:0\")\nb.to(\"cuda:1\")", &["2 warning device-name"]);
        reports("d = f\"{device_type}:{rank}\"", &["1 warning device-name"]);
    }
}
