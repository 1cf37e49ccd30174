//! A Pod, Job or MPIJob, seen the same way by every rule.

use hpurun_job::Site;
use hpurun_node::gaudi::Release;

use crate::activity::Activity;
use crate::command::Command;
use crate::program::Program;
use crate::yaml::Node;

pub const GAUDI: &str = "habana.ai/gaudi";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Pod,
    Job,
    MpiJob,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Only,
    Launcher,
    Worker,
}

pub struct Workload<'a> {
    pub kind: Kind,
    pub root: &'a Node,
    pub pods: Vec<Pod<'a>>,
    pub site: &'a Site,
    /// The lines of the file that are comments, without their `#`.
    pub comments: &'a [(usize, String)],
}

pub struct Pod<'a> {
    pub role: Role,
    pub replicas: u32,
    pub spec: &'a Node,
    pub containers: Vec<Container<'a>>,
    /// Cards of any make, in one replica.
    pub cards: u32,
    pub has_gaudi: bool,
}

pub struct Container<'a> {
    pub node: &'a Node,
    pub init: bool,
    pub cards: u32,
    pub program: Option<&'a Program>,
    pub commands: Vec<Command<'a>>,
}

impl Kind {
    fn pod_specs(self, root: &Node) -> Vec<(Role, u32, &Node)> {
        let paths: &[_] = match self {
            Self::Pod => &[(Role::Only, "spec")],
            Self::Job => &[(Role::Only, "spec.template.spec")],
            Self::MpiJob => &[
                (Role::Launcher, "spec.mpiReplicaSpecs.Launcher.template.spec"),
                (Role::Worker, "spec.mpiReplicaSpecs.Worker.template.spec"),
            ],
        };
        let workers = root.count_at("spec.mpiReplicaSpecs.Worker.replicas").unwrap_or(0);
        let found = |&(role, path): &(Role, &str)| {
            Some((role, if role == Role::Worker { workers } else { 1 }, root.at(path)?))
        };
        paths.iter().filter_map(found).collect()
    }

    /// The program of every container, which a [`Workload`] then borrows.
    pub fn programs(self, root: &Node, file: &str) -> Vec<Option<Program>> {
        let all = self.pod_specs(root).into_iter().flat_map(|(_, _, spec)| containers(spec));
        all.map(|(node, _)| Program::of(node, file)).collect()
    }
}

fn containers(spec: &Node) -> impl Iterator<Item = (&Node, bool)> {
    let init = spec.items_at("initContainers").iter().map(|node| (node, true));
    init.chain(spec.items_at("containers").iter().map(|node| (node, false)))
}

impl<'a> Workload<'a> {
    pub fn new(
        kind: Kind,
        root: &'a Node,
        programs: &'a [Option<Program>],
        site: &'a Site,
        comments: &'a [(usize, String)],
    ) -> Self {
        let mut programs = programs.iter().map(Option::as_ref);
        let pods = kind.pod_specs(root).into_iter().map(|(role, replicas, spec)| {
            let containers: Vec<_> = containers(spec)
                .map(|(node, init)| Container::new(node, init, programs.next().flatten(), site))
                .collect();
            let cards =
                containers.iter().filter(|container| !container.init).map(|container| container.cards);
            let has_gaudi =
                containers.iter().any(|container| container.amount(GAUDI).is_some_and(|cards| cards > 0.0));
            Pod { role, replicas, spec, cards: cards.fold(0, u32::saturating_add), has_gaudi, containers }
        });
        Self { kind, root, pods: pods.collect(), site, comments }
    }

    pub fn pod(&self, role: Role) -> Option<&Pod<'a>> {
        self.pods.iter().find(|pod| pod.role == role)
    }

    /// The Pod that runs the job's main command.
    pub fn driver(&self) -> Option<&Pod<'a>> {
        self.pod(Role::Only).or(self.pod(Role::Launcher))
    }

    /// The Pod in which the ranks run.
    pub fn host(&self) -> Option<&Pod<'a>> {
        self.pod(Role::Worker).or(self.driver())
    }

    pub fn containers(&self) -> impl Iterator<Item = &Container<'a>> {
        self.pods.iter().flat_map(|pod| &pod.containers)
    }

    pub fn cards(&self) -> u32 {
        self.pods.iter().map(|pod| pod.cards.saturating_mul(pod.replicas)).fold(0, u32::saturating_add)
    }

    /// Whether its work is a training, or any other program of the user's on cards, whatever that is called.
    pub fn trains(&self) -> bool {
        let least = if self.cards() > 0 { Activity::Setup } else { Activity::Parallel };
        self.driver().into_iter().flat_map(Pod::commands).any(|command| command.activity >= least)
    }
}

impl<'a> Pod<'a> {
    /// The container that the MPI Operator works with.
    pub fn first(&self) -> Option<&Container<'a>> {
        self.containers.iter().find(|container| !container.init)
    }

    /// The commands of all but the init containers.
    pub fn commands(&self) -> impl Iterator<Item = &Command<'a>> {
        self.containers.iter().filter(|container| !container.init).flat_map(|container| &container.commands)
    }
}

impl<'a> Container<'a> {
    fn new(node: &'a Node, init: bool, program: Option<&'a Program>, site: &Site) -> Self {
        let commands = Command::flattened(program.map(Command::of).unwrap_or_default());
        let mut container = Self { node, init, cards: 0, program, commands };
        let cards = [GAUDI, "nvidia.com/gpu", &site.cards.resource]
            .into_iter()
            .find_map(|name| container.amount(name));
        container.cards = cards.unwrap_or(0.0) as u32;
        container
    }

    /// The entry by which the scheduler counts a resource: the request, or else the limit.
    pub fn resource(&self, name: &str) -> Option<&'a Node> {
        ["resources.requests", "resources.limits"].into_iter().find_map(|path| self.node.at(path)?.get(name))
    }

    pub fn mount_paths(&self) -> impl Iterator<Item = &'a str> {
        self.node
            .items_at("volumeMounts")
            .iter()
            .map(|mount| mount.text_at("mountPath").trim_end_matches('/'))
    }

    pub fn amount(&self, name: &str) -> Option<f64> {
        hpurun_job::parse_quantity(self.resource(name)?.text())
    }

    /// Whether this is one of Intel's images, under Intel's name for it.
    pub fn is_stock_image(&self) -> bool {
        let image = self.node.text_at("image");
        image.contains("gaudi-docker/") && image.contains("/habanalabs/")
    }

    /// The Gaudi release that the image's name states.
    pub fn release(&self) -> Option<Release> {
        Release::of_image(self.node.text_at("image"))
    }

    /// Whether `env` or the script gives a variable a value.
    pub fn sets(&self, name: &str) -> bool {
        let as_argument = |text: &str| text.split_once(name).is_some_and(|(_, rest)| rest.starts_with('='));
        self.node.items_at("env").iter().any(|variable| variable.text_at("name") == name)
            || self.program.is_some_and(|program| as_argument(&program.text))
    }

    /// Whether variables can come from somewhere that the manifest does not show.
    pub fn has_hidden_variables(&self) -> bool {
        self.node.get("envFrom").is_some()
            || self.program.iter().flat_map(|program| program.nested.values()).any(|inner| inner.is_eval())
            || self.commands.iter().any(|command| matches!(command.step.name(), "source" | "." | "eval"))
    }
}
