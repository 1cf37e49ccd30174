//! Guesses at what a variable holds, from its name and from what the file assigns and passes to it.
//!
//! Variables are told apart by their last word alone, so `args.gpu` and `gpu` count as one.

use std::collections::{HashMap, HashSet};

use crate::index::{Index, within};
use crate::syntax::Node;

/// How many assignments and calls a value is followed through.
const HOPS: usize = 4;

#[derive(Default)]
pub struct Values<'a> {
    gpu_numbers: HashSet<&'a str>,
    optimizers: HashSet<&'a str>,
    schedulers: HashSet<&'a str>,
    imported: HashSet<&'a str>,
    /// Used as a number, so a number there must stay one.
    counted: HashSet<&'a str>,
    /// Passed to `.to()` or `torch.device()`.
    destinations: HashSet<&'a str>,
    /// The parameters of the file's functions and classes, without `self`.
    signatures: HashMap<&'a str, Vec<&'a str>>,
}

impl<'a> Values<'a> {
    pub fn infer(index: &Index<'a>) -> Self {
        let imported = index.imports.iter().map(|import| import.name).collect();
        let mut values = Self { imported, ..Self::default() };
        for function in index.all("function_definition") {
            values.read_signature(function);
        }
        let destinations =
            index.calls("to").chain(index.calls("device")).filter_map(|call| call.positional(0));
        values.destinations = destinations.map(Node::name).filter(|name| !name.is_empty()).collect();
        values.optimizers.extend(index.calls("zero_grad").filter_map(Node::receiver).map(Node::name));
        for call in index.calls("spawn").chain(index.calls("start_processes")) {
            let worker = call.argument(0, "fn").and_then(|worker| values.signatures.get(worker.name()));
            values.gpu_numbers.extend(worker.and_then(|parameters| parameters.first()));
        }
        for option in index.calls("add_argument") {
            if option.keyword("type").is_some_and(|kind| kind.text() == "int") {
                values.gpu_numbers.extend(option_name(option).filter(|name| names_a_device(name)));
            }
        }
        let (mut bindings, uses_torch) = (Vec::new(), index.uses_torch());
        for node in index.all("identifier").chain(index.all("attribute")) {
            // Cameras and sound cards have device numbers too.
            let foreign = !uses_torch && node.role() != "left";
            if node.name().eq_ignore_ascii_case("device") && (foreign || is_counted(node)) {
                values.counted.insert(node.name());
            }
            // Only a variable can hand on a rank or an optimizer as an argument.
            if node.passed_to().is_some_and(|call| values.signatures.contains_key(call.callee())) {
                bindings.push((values.target(node), node));
            }
        }
        for assignment in index.all("assignment") {
            let Some(right) = assignment.field("right") else { continue };
            let parts = if right.is("expression_list") { right.children().collect() } else { vec![right] };
            bindings.extend(parts.into_iter().map(|value| (values.target(value), value)));
        }
        for _ in 0..HOPS {
            let known = values.gpu_numbers.len() + values.optimizers.len();
            for &(name, value) in &bindings {
                values.bind(index, name, value);
            }
            if known == values.gpu_numbers.len() + values.optimizers.len() {
                break;
            }
            // Calls tell all they know at once; only variables pass on more.
            bindings.retain(|(_, value)| !value.is("call"));
        }
        for each in index.all("for_statement") {
            let source = each.field("right").map(|source| source.receiver().unwrap_or(source));
            if source.is_some_and(|source| values.is_optimizer(source)) {
                values.optimizers.extend(each.field("left").map(Node::name));
            }
        }
        values.optimizers.remove("");
        values
    }

    fn read_signature(&mut self, function: Node<'a>) {
        let parameters = || function.field("parameters").into_iter().flat_map(Node::children);
        for parameter in parameters() {
            match parameter.field("type").map_or("", Node::text) {
                "int" if names_a_device(parameter.name()) => self.gpu_numbers.insert(parameter.name()),
                kind if kind.ends_with("Optimizer") => self.optimizers.insert(parameter.name()),
                _ => false,
            };
        }
        let class = function.enclosing("class_definition").filter(|_| function.name() == "__init__");
        let names = parameters().map(Node::name).skip_while(|name| matches!(*name, "self" | "cls"));
        self.signatures.insert(class.unwrap_or(function).name(), names.collect());
    }

    fn bind(&mut self, index: &Index<'a>, name: &'a str, value: Node<'a>) {
        if name.is_empty() {
            return;
        }
        let maker = if value.is("call") { index.path(value) } else { "" };
        if maker.contains("scheduler") || within(maker, "torch.optim.swa_utils") {
            self.schedulers.insert(name);
        } else if within(maker, "torch.optim")
            || self.optimizers.contains(value.name()) && !value.name().is_empty()
        {
            self.optimizers.insert(name);
        }
        // `x = 0` says nothing about a later `.to(x)`, which may well take a tensor.
        let plausible = names_a_device(name)
            || value.is("call") && ["rank", "RANK"].iter().any(|word| value.text().contains(word));
        if plausible && self.is_gpu_number(value) && !self.becomes_device(value) {
            self.gpu_numbers.insert(name);
        }
    }

    pub fn is_gpu_number(&self, node: Node<'a>) -> bool {
        let node = node.bare();
        match node.kind() {
            "integer" => true,
            "identifier" | "attribute" => {
                self.gpu_numbers.contains(node.name()) || names_a_number(node.name())
            }
            "call" => {
                matches!(node.callee(), "int" | "current_device" | "local_rank")
                    || node.callee().ends_with("_rank")
                    || self.is_number_of_tensor(node)
            }
            "binary_operator" => {
                let operand = |side: Node<'a>| {
                    !side.is("integer") && !side.is("binary_operator") && self.is_gpu_number(side)
                };
                node.sides()
                    .is_some_and(|(left, right)| !left.is("string") && (operand(left) || operand(right)))
            }
            "subscript" => node
                .field("value")
                .is_some_and(|list| matches!(list.name(), "gpus" | "gpu_ids" | "device_ids" | "gpu_list")),
            "conditional_expression" => node.child(0).is_some_and(|first| self.is_gpu_number(first)),
            _ => false,
        }
    }

    /// Whether this is a tensor's `get_device()`. Users' own helpers go by that name too.
    pub fn is_number_of_tensor(&self, node: Node<'a>) -> bool {
        let Some(owner) = node.receiver().filter(|_| node.callee() == "get_device") else { return false };
        let first_word = owner.text().split('.').next().unwrap_or("");
        let name = owner.name().to_lowercase();
        let helpers = ["self", "util", "arg", "opt", "cfg", "conf", "model", "net", "trainer", "manager"];
        node.arguments().next().is_none()
            && !self.signatures.contains_key("get_device")
            && !self.imported.contains(first_word)
            && !helpers.iter().any(|word| name.starts_with(word) || name.ends_with(word))
    }

    /// Whether this is the right side of `device = NUMBER`, where nothing relies on its being a number.
    pub fn becomes_device(&self, value: Node<'a>) -> bool {
        let name = self.target(value);
        value.role() == "right"
            && value.parent().is("assignment")
            && name.eq_ignore_ascii_case("device")
            && !self.counted.contains(name)
            && !value.is("conditional_expression")
            && value.name() != name
            && self.is_gpu_number(value)
    }

    pub fn is_device_name(&self, name: &str) -> bool {
        let lower = name.to_lowercase();
        lower.contains("device") && lower != "pin_memory_device"
            || lower.split('_').any(|word| word == "dev")
            || matches!(lower.as_str(), "map_location" | "loc" | "gpu" | "cuda")
            || self.destinations.contains(name)
    }

    pub fn is_optimizer(&self, node: Node<'a>) -> bool {
        let node = if node.is("subscript") { node.field("value").unwrap_or(node) } else { node };
        let (name, lower) = (node.name(), node.name().to_lowercase());
        let camel_case = name.strip_prefix("opt").is_some_and(|rest| rest.starts_with(char::is_uppercase));
        let named = camel_case
            || lower.contains("optim")
            || lower.split('_').any(|word| matches!(word, "opt" | "opts"));
        (named || self.optimizers.contains(name))
            && !lower.contains("sched")
            && !self.schedulers.contains(name)
    }

    /// The name that an expression's value is given to: a variable, a parameter, a key or an option.
    pub fn target(&self, value: Node<'a>) -> &'a str {
        let mut node = value;
        loop {
            let parent = node.parent();
            let name_of = |field| {
                parent.field(field).map_or("", |left: Node<'a>| match left.kind() {
                    "subscript" => left.field("subscript").and_then(Node::literal).unwrap_or(""),
                    _ => left.literal().unwrap_or(left.name()),
                })
            };
            let position = || parent.children().take(64).position(|child| child == node);
            node = match parent.kind() {
                "parenthesized_expression" => parent,
                "boolean_operator" if parent.operator() == "or" => parent,
                "conditional_expression" if parent.child(1) != Some(node) => parent,
                "assignment" if node.role() == "right" => return name_of("left"),
                "pair" if node.role() == "value" => return name_of("key"),
                "return_statement" => return parent.enclosing("function_definition").map_or("", Node::name),
                "default_parameter" | "typed_default_parameter" => return parent.name(),
                "keyword_argument" if parent.name() != "default" => return parent.name(),
                "keyword_argument" => match node.passed_to() {
                    Some(call) if call.callee() == "field" => call,
                    call => return call.and_then(option_name).unwrap_or(""),
                },
                "expression_list" if parent.role() == "right" => {
                    let left = parent.parent().field("left").filter(|left| left.is("pattern_list"));
                    return left.zip(position()).and_then(|(left, at)| left.child(at)).map_or("", Node::name);
                }
                "argument_list" => {
                    let (call, at) = (parent.parent(), position().unwrap_or(usize::MAX));
                    let key = |at| call.positional(at).and_then(Node::literal).unwrap_or("");
                    return match (call.callee(), at) {
                        ("get" | "getenv" | "setdefault" | "pop", 1) => key(0),
                        ("getattr", 2) => key(1),
                        (callee, _) => self
                            .signatures
                            .get(callee)
                            .and_then(|names| names.get(at))
                            .map_or("", |name| name),
                    };
                }
                _ => return "",
            };
        }
    }
}

/// The long name of an argparse or click option.
pub fn option_name<'a>(call: Node<'a>) -> Option<&'a str> {
    let longest = call.arguments().filter_map(Node::literal).max_by_key(|flag| flag.len())?;
    matches!(call.callee(), "add_argument" | "add_option" | "option").then(|| longest.trim_start_matches('-'))
}

fn names_a_device(name: &str) -> bool {
    let lower = name.to_lowercase();
    lower.ends_with("device") || matches!(lower.as_str(), "dev" | "cuda")
}

fn names_a_number(name: &str) -> bool {
    let lower = name.to_lowercase();
    let numbered =
        ["_id", "id", "_idx", "_index", "_no"].iter().find_map(|suffix| lower.strip_suffix(suffix));
    let last = numbered.unwrap_or(&lower).rsplit('_').next().unwrap_or("");
    matches!(last, "rank" | "gpu") || numbered.is_some() && matches!(last, "device" | "dev" | "cuda")
}

fn is_counted(node: Node) -> bool {
    let parent = node.parent();
    let with_a_number = || {
        !parent
            .children()
            .any(|side| matches!(side.kind(), "string" | "tuple" | "none") || side.callee() == "device")
    };
    let callee = node.passed_to().map_or("", Node::callee);
    let spelled = parent.is("interpolation") || matches!(callee, "str" | "format");
    matches!(node.role(), "subscript" | "condition")
        || matches!(parent.kind(), "binary_operator" | "not_operator")
        || spelled && !node.is_shown()
        || matches!(callee, "int" | "range" | "VideoCapture")
        || callee.contains("seed")
        || parent.is("keyword_argument") && ["rank", "seed"].iter().any(|word| parent.name().ends_with(word))
        || node.enclosing("call").is_some_and(|call| call.callee() == "barrier")
        || parent.is("comparison_operator") && with_a_number()
}
