//! Imports from `torch.cuda` that the other rules have made unnecessary.

use std::collections::HashSet;

use super::{DOES_NOTHING, Rule};
use crate::changes::Changes;
use crate::edit::replace;
use crate::index::{Import, within};
use crate::script::Script;
use crate::syntax::Node;

pub const RULE: Rule = Rule {
    name: "unused-import",
    summary: "An import from `torch.cuda` whose last use was rewritten",
    example: ["from torch.cuda import device_count\nn = device_count()", "n = ACCELERATOR.device_count()"],
    rewrite,
    ..DOES_NOTHING
};

fn cuda_imports<'s, 'a>(script: &'s Script<'a>) -> impl Iterator<Item = &'s Import<'a>> {
    script.imports.iter().filter(|import| within(&import.path, "torch.cuda") && import.name != "torch")
}

/// The names imported from `torch.cuda` that the file uses. One that it never used may be there for other files.
pub fn cuda_names_in_use(script: &Script) -> Vec<String> {
    let imported: HashSet<&str> = cuda_imports(script).map(|import| import.name).collect();
    if imported.is_empty() {
        return Vec::new();
    }
    let used: HashSet<&str> =
        script.all("identifier").map(Node::text).filter(|name| imported.contains(name)).collect();
    used.into_iter().map(str::to_owned).collect()
}

fn rewrite<'a>(script: &Script<'a>, changes: &mut Changes<'_, 'a>) {
    let in_use = cuda_names_in_use(script);
    let unused: Vec<Node> = cuda_imports(script)
        .filter(|import| {
            changes.used_at_first.iter().any(|name| name == import.name && !in_use.contains(name))
        })
        .map(|import| import.node)
        .collect();
    for &item in &unused {
        let statement = item.parent();
        let is_item = |node: &Node| node.role() == "name";
        let all_unused = statement.children().filter(is_item).all(|other| unused.contains(&other));
        let range = match (item.previous_sibling().filter(is_item), item.next_sibling()) {
            (_, Some(next)) if !all_unused => item.start()..next.start(),
            (Some(previous), None) if !all_unused => previous.end()..item.end(),
            _ if statement.parent().is("module")
                && statement.indentation().is_some()
                && statement.ends_line() =>
            {
                statement.start()..statement.tree.next_line(statement.end())
            }
            _ => continue,
        };
        changes.make(item, vec![replace(range, "")]);
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::{keeps, rewrites};

    #[test]
    fn only_names_that_became_unused_are_removed() {
        let ported = "c = torch.autocast(DEVICE, enabled=False)";
        rewrites(
            "from torch.cuda.amp import GradScaler, autocast\nc = autocast(False)\ns = GradScaler(enabled=False)",
            &format!("{ported}\ns = torch.amp.GradScaler(enabled=False)"),
        );
        rewrites(
            "from torch.cuda.amp import GradScaler, autocast\nc = autocast(False)\ns: GradScaler",
            &format!("from torch.cuda.amp import GradScaler\n{ported}\ns: GradScaler"),
        );
        rewrites(
            "from torch import cuda, nn\ncuda.synchronize()",
            "from torch import nn\nACCELERATOR.synchronize()",
        );
        keeps("from torch.cuda.amp import autocast");
    }
}
