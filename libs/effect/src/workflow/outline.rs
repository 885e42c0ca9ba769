//! Which rules of the whole file take which effects' facts. An effect's process knows only its own rules in full, and those of
//! an external effect are for its own program to read. So this looks at just the keys that all rules have.

use std::collections::BTreeSet;

use config::{Name, Section};
use providers::{Source, Sources};
use rules::Matcher;

use crate::Definition;

pub(crate) struct Outline<'a> {
    sources: &'a Sources,
    effects: Vec<Effect>,
    rules: Vec<Rule<'a>>,
}

struct Effect {
    name: String,
    /// The name of the source that its facts come from.
    facts: String,
    /// The sources of its rules, built-in ones too.
    reads: Vec<String>,
}

struct Rule<'a> {
    effect: usize,
    name: String,
    /// The rule's own table comes first.
    inputs: Vec<Input<'a>>,
}

/// A table that names some events: a rule, or one of its `wait_for` and `cancel_on`.
struct Input<'a> {
    section: Section<'a>,
    source: String,
    types: Matcher,
    /// The rule's action never runs without such an event.
    is_needed: bool,
}

/// What two events must have in common, beside a key, for one to be the other's signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Sharing {
    /// They are never of one tenant, so the rule itself has said that they belong together.
    Nothing,
    Tenant,
    TenantAndAccount,
}

impl<'a> Outline<'a> {
    pub fn read(any: &Section<'a>, sources: &'a Sources) -> Self {
        let (mut effects, mut rules) = (Vec::new(), Vec::new());
        for (named, section) in any.glance_at_root().named_sections("effects") {
            let own = Vec::from_iter(section.list("rules").iter().map(|rule| Rule::read(effects.len(), rule)));
            let mut reads: Vec<String> = section.optional("sources").unwrap_or_default();
            reads.extend(own.iter().map(|rule| rule.inputs[0].source.clone()));
            effects.push(Effect { facts: Source::facts_of(&named.name), name: named.name, reads });
            rules.extend(own);
        }
        Self { sources, effects, rules }
    }

    /// Whether any rule takes this type of the effect's facts.
    pub fn is_followed(&self, effect: &str, fact_type: &str) -> bool {
        let source = Source::facts_of(effect);
        self.rules.iter().flat_map(|rule| &rule.inputs).any(|input| input.takes(&source, fact_type))
    }

    /// What may follow from these types of an effect's facts, and from that in turn, as lines for people.
    pub fn describe_followers(&self, effect: &str, types: &[String]) -> Vec<String> {
        let (mut lines, mut seen) = (Vec::new(), BTreeSet::new());
        let mut next = Vec::from_iter(types.iter().map(|fact_type| (Source::facts_of(effect), fact_type.clone())));
        while let Some((source, fact_type)) = next.pop() {
            for (index, rule) in self.rules.iter().enumerate() {
                for (place, input) in
                    rule.inputs.iter().enumerate().filter(|(_, input)| input.takes(&source, &fact_type))
                {
                    let verb = match (place, input.is_needed) {
                        (0, _) => "starts",
                        (_, true) => "is awaited by",
                        _ => "cancels",
                    };
                    let Effect { name, facts, .. } = &self.effects[rule.effect];
                    lines.push(format!("{fact_type} of {source} {verb} {name}, rule {}", rule.name));
                    if input.is_needed && seen.insert(index) {
                        next.extend(endings(&rule.name).map(|ending| (facts.clone(), ending)));
                    }
                }
            }
        }
        lines
    }

    pub fn sharing(&self, one: &Source, other: &Source) -> Sharing {
        let (ours, theirs) = (self.roots(&one.name), self.roots(&other.name));
        let of_pair = |(ours, theirs): (&Source, &Source)| match (&ours.scope, &theirs.scope) {
            (ours, theirs) if ours.tenant != theirs.tenant => Sharing::Nothing,
            (ours, theirs) if ours.provider != theirs.provider => Sharing::Tenant,
            _ => Sharing::TenantAndAccount,
        };
        let pairs = ours.iter().flat_map(|ours| theirs.iter().map(move |theirs| (*ours, *theirs)));
        pairs.map(of_pair).max().unwrap_or(Sharing::Nothing)
    }

    /// The sources at which the chains begin that lead to this one.
    fn roots(&self, source: &str) -> Vec<&'a Source> {
        let (mut next, mut seen) = (vec![source], BTreeSet::new());
        while let Some(name) = next.pop() {
            if seen.insert(name) {
                let effect = self.effects.iter().find(|effect| effect.facts == name);
                next.extend(effect.into_iter().flat_map(|effect| &effect.reads).map(String::as_str));
            }
        }
        seen.into_iter().filter_map(|name| Some(&**self.sources.get(name)?)).collect()
    }

    /// The rules by which `start` leads back to itself, if it does.
    fn cycle(&self, start: usize) -> Option<Vec<usize>> {
        let (mut paths, mut seen) = (vec![vec![start]], BTreeSet::new());
        while let Some(path) = paths.pop() {
            let last = &self.rules[path[path.len() - 1]];
            let (source, endings) = (&self.effects[last.effect].facts, endings(&last.name));
            let needs = |input: &Input| input.is_needed && endings.iter().any(|ending| input.takes(source, ending));
            for (index, _) in self.rules.iter().enumerate().filter(|(_, rule)| rule.inputs.iter().any(needs)) {
                let longer = [&path[..], &[index]].concat();
                if index == start {
                    return Some(longer);
                }
                paths.extend(seen.insert(index).then_some(longer));
            }
        }
        None
    }
}

impl<'a> Rule<'a> {
    fn read(effect: usize, section: &Section<'a>) -> Self {
        let own: String = section.optional("source").unwrap_or_default();
        let input = |section: Section<'a>, is_needed| Input {
            source: section.optional("source").unwrap_or_else(|| own.clone()),
            types: Matcher::of_types(&section.optional::<Vec<String>>("types").unwrap_or_default()),
            section,
            is_needed,
        };
        let waits = section.section("wait_for");
        let needed = [section.clone()].into_iter().chain(waits.keys().map(|name| waits.section(name)));
        let cancels = section.list("cancel_on").into_iter().map(|section| input(section, false));
        let name = section.optional::<Name>("name").map(|name| name.0).unwrap_or_default();
        Self { effect, name, inputs: needed.map(|section| input(section, true)).chain(cancels).collect() }
    }
}

impl Input<'_> {
    fn takes(&self, source: &str, fact_type: &str) -> bool {
        self.source == source && self.types.wants(fact_type)
    }
}

/// The types of a rule's facts: for an action that is done, and for one that is dead.
pub(crate) fn endings(rule: &str) -> [String; 2] {
    ["done", "dead"].map(|ending| format!("{rule}.{ending}"))
}

/// Records a fault for each cycle, and for each type of fact that a rule names and nothing produces. `definitions` are those of
/// the effects that are not external.
pub fn check(root: &Section, sources: &Sources, definitions: &[&Definition]) {
    let outline = Outline::read(root, sources);
    for (index, effect) in outline.effects.iter().enumerate() {
        let definition = definitions.iter().find(|definition| definition.name.name == effect.name);
        let rules = outline.rules.iter().filter(|rule| rule.effect == index).map(|rule| &rule.name);
        let mut made = BTreeSet::from_iter(rules.flat_map(|rule| endings(rule)));
        made.extend(definition.into_iter().flat_map(|definition| definition.fact_types.clone()));
        // An external effect may have facts of its own, which only its program knows.
        let is_known = |glob: &str| definition.is_some() || glob.ends_with(".done") || glob.ends_with(".dead");
        let is_never_made =
            |glob: &String| is_known(glob) && !made.iter().any(|fact_type| Matcher::of_types(&[glob]).wants(fact_type));
        for input in outline.rules.iter().flat_map(|rule| &rule.inputs).filter(|input| input.source == effect.facts) {
            for glob in input.types.types().filter(is_never_made) {
                let known = Vec::from_iter(made.iter().map(String::as_str)).join(", ");
                let problem = format!("the effect {} never produces {glob:?}", effect.name);
                input.section.in_earnest().fault("types", problem, format_args!("use one of: {known}"));
            }
        }
    }
    for (index, rule) in outline.rules.iter().enumerate() {
        // Each cycle is reported once, at its first rule.
        if let Some(path) = outline.cycle(index).filter(|path| path.iter().min() == Some(&index)) {
            let name = |index: &usize| {
                let rule = &outline.rules[*index];
                format!("{}.{}", outline.effects[rule.effect].name, rule.name)
            };
            let problem = format!("these rules form a cycle: {}", Vec::from_iter(path.iter().map(name)).join(" -> "));
            rule.inputs[0].section.in_earnest().fault("source", problem, "narrow the `types` of one of them");
        }
    }
}
