//! In lazy mode a Gaudi only collects operations; `mark_step` ends a graph and runs it.

use super::Rule;
use crate::changes::Changes;
use crate::edit::{Edit, insert};
use crate::report::Report;
use crate::script::Script;
use crate::syntax::Node;

pub const RULE: Rule = Rule {
    name: "mark-step",
    summary: "`mark_step()` after each backward pass, after each optimizer's step (not a scheduler's), \
              and after an evaluation batch that reads no value back",
    example: [
        "loss.backward()\noptimizer.step()",
        "loss.backward()\nmark_step()\noptimizer.step()\nmark_step()",
    ],
    rewrite,
    report,
};

fn steps<'a>(script: &Script<'a>) -> Vec<Node<'a>> {
    if !script.uses_torch() {
        return Vec::new();
    }
    let backward = script.calls("backward").filter(|call| {
        let is_torch = call.receiver().is_some() || script.path(*call) == "torch.autograd.backward";
        // A hand-written gradient calls the `backward` of its parts, and uses their results.
        let in_gradient =
            call.enclosing("function_definition").is_some_and(|function| function.name() == "backward");
        is_torch && (call.is_statement() || !in_gradient)
    });
    let step = script.calls("step").filter(|call| {
        let Some(receiver) = call.receiver() else { return false };
        let scaled = receiver.name().to_lowercase().contains("scaler") && call.arguments().next().is_some();
        let given_optimizer =
            call.argument(0, "optimizer").is_some_and(|first| script.values.is_optimizer(first));
        script.values.is_optimizer(receiver)
            || scaled
            || given_optimizer && !receiver.text().to_lowercase().contains("sched")
    });
    backward.chain(step).collect()
}

fn marks(node: Node) -> bool {
    node.descendants().any(|node| node.is("call") && node.callee().starts_with("mark_step"))
}

/// Also accepts the usual `if hpu: htcore.mark_step()`.
fn is_marked(statement: Node) -> bool {
    let starts_with_mark = |next: Node| match next.kind() {
        "expression_statement" => marks(next),
        "if_statement" => next.field("consequence").and_then(|block| block.child(0)).is_some_and(marks),
        _ => false,
    };
    statement.next_sibling().is_some_and(starts_with_mark)
}

/// Whether the next statement runs right after this call.
fn can_be_followed(call: Node) -> bool {
    let statement = call.statement();
    statement.is("expression_statement")
        && !call.lineage().take_while(|node| *node != statement).any(|node| node.is("lambda"))
}

fn after(statement: Node) -> Edit {
    match statement.indentation() {
        Some(indent) if statement.ends_line() => {
            insert(statement.tree.line_end(statement.end()), format!("\n{indent}$mark_step()"))
        }
        _ => insert(statement.end(), "; $mark_step()"),
    }
}

fn rewrite<'a>(script: &Script<'a>, changes: &mut Changes<'_, 'a>) {
    for call in steps(script) {
        if can_be_followed(call) && !is_marked(call.statement()) {
            changes.make(call.statement(), vec![after(call.statement())]);
        }
    }
    for body in
        script.all("for_statement").filter(|node| evaluates(*node)).filter_map(|node| node.field("body"))
    {
        let reads_back = |node: Node| {
            matches!(node.callee(), "item" | "cpu" | "tolist" | "numpy" | "float" | "int" | "backward")
        };
        let casts = |node: Node| node.receiver().is_some() && matches!(node.callee(), "float" | "int");
        let (Some(indent), Some(last)) = (body.child(0).and_then(Node::indentation), body.children().last())
        else {
            continue;
        };
        let leaves = matches!(last.kind(), "break_statement" | "continue_statement" | "return_statement");
        let end = last.descendants().rfind(|node| node.kind().ends_with("_statement")).unwrap_or(last).end();
        if !leaves
            && !marks(body)
            && !body.descendants().any(|node| node.is("call") && reads_back(node) && !casts(node))
        {
            changes.make(body, vec![insert(body.tree.line_end(end), format!("\n{indent}$mark_step()"))]);
        }
    }
}

/// Whether this loop goes through a loader's batches without gradients.
fn evaluates(node: Node) -> bool {
    let no_grad = |part: Node| part.text().contains("no_grad") || part.text().contains("inference_mode");
    let switches_off = |node: Node| {
        node.children().any(|part| matches!(part.kind(), "with_clause" | "decorator") && no_grad(part))
    };
    let wraps = |node: &Node| matches!(node.kind(), "with_statement" | "decorated_definition");
    let source = node.field("right").map_or(String::new(), |source| source.text().to_lowercase());
    (source.contains("loader") || source.contains("batches"))
        && node
            .lineage()
            .chain(node.field("body").into_iter().flat_map(Node::children))
            .filter(wraps)
            .any(switches_off)
}

fn report<'a>(script: &Script<'a>, report: &mut Report<'_, 'a>) {
    for call in steps(script).into_iter().filter(|call| !can_be_followed(*call)) {
        let message = format!(
            "lazy mode needs a `mark_step` after this `{}`, and hpurun cannot insert one here",
            call.callee()
        );
        let fix = "put the call in a separate statement and run `hpurun port` again, or use `--mode eager`";
        report.warning(call, message, fix);
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::{keeps, reports, rewrites};

    /// `@` marks the lines that get a `mark_step`.
    fn marks(code: &str) {
        let marked = |line: &str| match line.strip_suffix('@') {
            Some(line) => format!("{line}\n{}mark_step()", &line[..line.len() - line.trim_start().len()]),
            None => line.to_owned(),
        };
        rewrites(&code.replace('@', ""), &code.lines().map(marked).collect::<Vec<_>>().join("\n"));
    }

    #[test]
    fn optimizers_but_not_schedulers() {
        marks(
            "for b in data:\n    (loss / 4).backward()  # sum@\n    opt_g.step()@\n    scheduler.step()\n    env.step(a)",
        );
        marks(
            "adam = torch.optim.Adam(p)\nlr_opt = torch.optim.lr_scheduler.StepLR(adam, 1)\nadam.step()@\nlr_opt.step()",
        );
        marks("optD.step()@\nfor each in optimizers.values():\n    each.step()@");
        marks("def f(o, s):\n    o.zero_grad()\n    o.step()@\n    s.step()");
        marks("scaler.scale(loss).backward()@\nscaler.step(o)@\nscaler.update()");
        marks("self.optimizers[0].step()@\nloss = optimizer.step(closure)@\noptimizer_scheduler.step()");
    }

    #[test]
    fn statements_that_share_a_line() {
        rewrites("if last: opt.step()", "if last: opt.step(); mark_step()");
        rewrites("l.backward(); opt.step()", "l.backward(); mark_step(); opt.step(); mark_step()");
    }

    #[test]
    fn evaluation() {
        marks("with torch.no_grad():\n    for x in loader:\n        total += model(x)@");
        rewrites(
            "for x in loader:\n    with torch.no_grad():\n        total += f(\n            x\n        )\n    # done",
            "for x in loader:\n    with torch.no_grad():\n        total += f(\n            x\n        )\n    mark_step()\n    # done",
        );
        keeps("with torch.no_grad():\n    for x in loader:\n        total += model(x).item()");
    }

    #[test]
    fn marks_that_are_there_count() {
        keeps("loss.backward()\nhtcore.mark_step()\noptimizer.step()\nif lazy:\n    htcore.mark_step()");
    }

    #[test]
    fn a_step_with_no_place_after_it() {
        reports(
            "def f():\n    return optimizer.step()\ng = lambda: loss.backward()",
            &["2 warning mark-step", "3 warning mark-step"],
        );
    }

    #[test]
    fn other_libraries_are_left_alone() {
        let turtle = "import turtle\nturtle.backward(10)\n";
        assert_eq!(crate::testing::ported(turtle).text, turtle);
    }
}
