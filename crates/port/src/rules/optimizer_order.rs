//! In lazy mode a move to the card replaces a module's parameters, so an earlier optimizer holds the old ones.

use std::collections::HashMap;

use super::{DOES_NOTHING, Rule};
use crate::index::within;
use crate::report::Report;
use crate::script::Script;
use crate::syntax::Node;

const EXAMPLE: &str = "opt = torch.optim.SGD(net.parameters())\nnet.to(device)";

pub const RULE: Rule = Rule {
    name: "optimizer-order",
    summary: "An optimizer created before its model is moved to the device, within one function",
    example: [EXAMPLE, EXAMPLE],
    report,
    ..DOES_NOTHING
};

fn report<'a>(script: &Script<'a>, report: &mut Report<'_, 'a>) {
    let key =
        |model: Node<'a>| (model.enclosing("function_definition").map(|function| function.id), model.text());
    let mut first_moves = HashMap::new();
    for call in script.calls("to") {
        let assigned = call.enclosing("assignment").and_then(|assignment| assignment.field("left"));
        for model in call.receiver().into_iter().chain(assigned) {
            first_moves.entry(key(model)).or_insert(call);
        }
    }
    for parameters in script.calls("parameters") {
        let optimizer = parameters.passed_to().filter(|call| within(script.path(*call), "torch.optim"));
        let moved = parameters.receiver().and_then(|model| first_moves.get(&key(model)));
        if let Some((optimizer, _)) =
            optimizer.zip(moved).filter(|(optimizer, moved)| moved.id > optimizer.id)
        {
            let message = "this optimizer is created before its model is moved to the device, so in lazy mode it may update the old parameters";
            report.warning(optimizer, message, "move the model to the device first");
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::reports;

    #[test]
    fn only_the_first_move_counts() {
        reports("opt = torch.optim.SGD(net.parameters())\nnet = net.cuda()", &["1 warning optimizer-order"]);
        reports("net = Net().cuda()\nopt = torch.optim.SGD(net.parameters())\nnet.to('cpu')", &[]);
    }
}
