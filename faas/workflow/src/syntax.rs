//! Reads Composer's syntax tree, and reduces its derived combinators to the primitive ones as
//! Composer's documentation defines them, so that errors and variables behave the same.

use std::fmt::Display;
use std::sync::Arc;

use bytes::Bytes;
use faas_types::name::FullName;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::builtin::{Builtin, COUNT, PARAMS, VALUE, Variables};
use super::form::Form;
use super::site::{Site, Work};
use super::value::{self, Members};

const MAX_NESTING: usize = 32;
const MAX_NODES: usize = 10_000;
const ROOT: &str = "root";

#[derive(Clone, Debug, thiserror::Error)]
#[error("The workflow is not valid at {place}: {problem}")]
pub struct SyntaxError {
    place: String,
    problem: String,
}

impl SyntaxError {
    pub(super) fn at(place: &str, problem: impl Display) -> Self {
        Self { place: place.into(), problem: problem.to_string() }
    }
}

#[derive(Debug)]
pub(super) enum Node {
    Sequence(Vec<Node>),
    Stage(Site),
    Apply(Builtin),
    If(Box<[Node; 3]>),
    /// The test, and the body.
    While(Box<[Node; 2]>, Arc<str>),
    DoWhile(Box<[Node; 2]>, Arc<str>),
    Try(Box<[Node; 2]>),
    Finally(Box<[Node; 2]>),
    /// With no variables, it hides the nearest `let` that is not yet hidden.
    Let(Option<Variables>, Box<Node>),
    Parallel(Vec<Node>, Arc<str>),
    Map(Box<Node>, Arc<str>),
}

fn series<const N: usize>(nodes: [Node; N]) -> Node {
    Node::Sequence(nodes.into())
}

fn mask(node: Node) -> Node {
    Node::Let(None, node.into())
}

fn declare(name: &str, value: impl Into<Bytes>, node: Node) -> Node {
    Node::Let(Some(vec![(name.into(), value.into())]), node.into())
}

fn after(first: Builtin, node: Node) -> Node {
    Node::Finally([Node::Apply(first), node].into())
}

fn store() -> Builtin {
    Builtin::Store(PARAMS.into())
}

fn load() -> Builtin {
    Builtin::Load(PARAMS.into())
}

fn saving(node: Node) -> Node {
    declare(PARAMS, "null", after(store(), node))
}

/// Marks a test whose result is discarded after it decides, so that only its truth needs a guess.
fn deciding(mut test: Node) -> Node {
    let mut last = Some(&mut test);
    while let Some(node) = last {
        last = match node {
            Node::Sequence(nodes) => nodes.last_mut(),
            Node::Let(_, inner) => Some(inner),
            Node::Stage(site) => {
                site.is_test = true;
                None
            }
            _ => None,
        };
    }
    mask(test)
}

fn saving_loop(test: Node, body: Node, make: impl FnOnce(Box<[Node; 2]>) -> Node) -> Node {
    let body = after(load(), series([mask(body), Node::Apply(store())]));
    saving(series([make([deciding(test), body].into()), Node::Apply(load())]))
}

fn retain(body: Node) -> Node {
    saving(series([mask(body), Node::Apply(Builtin::Retain)]))
}

fn retain_catch(body: Node) -> Node {
    let caught = Node::Finally([body, Node::Apply(Builtin::Wrap("result"))].into());
    series([retain(caught), Node::Apply(Builtin::Unwrap)])
}

struct Reader<'a> {
    owner: &'a str,
    nodes: usize,
}

/// One combinator's fields.
struct Fields<'a> {
    members: Members<'a>,
    place: Arc<str>,
    depth: usize,
}

impl<'a> Fields<'a> {
    fn error(&self, problem: impl Display) -> SyntaxError {
        SyntaxError::at(&self.place, problem)
    }

    fn raw(&self, key: &str) -> Result<&'a RawValue, SyntaxError> {
        self.members.get(key).copied().ok_or_else(|| self.error(format!("it has no `{key}`")))
    }

    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<T, SyntaxError> {
        serde_json::from_str(self.raw(key)?.get())
            .map_err(|_| self.error(format!("its `{key}` has the wrong type")))
    }

    fn stage(&self, work: Work) -> Node {
        Node::Stage(Site { place: Arc::clone(&self.place), work, is_test: false })
    }

    fn counted(&self, node: Node) -> Result<Node, SyntaxError> {
        Ok(declare(COUNT, self.get::<f64>(COUNT)?.to_string(), node))
    }
}

impl Reader<'_> {
    fn child(&mut self, parent: &Fields<'_>, key: &str) -> Result<Node, SyntaxError> {
        self.node(parent.raw(key)?, format!("{}.{key}", parent.place), parent.depth + 1)
    }

    fn pair(&mut self, parent: &Fields<'_>, keys: [&str; 2]) -> Result<[Node; 2], SyntaxError> {
        Ok([self.child(parent, keys[0])?, self.child(parent, keys[1])?])
    }

    fn components(&mut self, parent: &Fields<'_>) -> Result<Vec<Node>, SyntaxError> {
        let items = value::items(parent.raw("components")?.get().as_bytes());
        let items = items.ok_or_else(|| parent.error("its `components` is not a list"))?;
        let place = |index| format!("{}[{index}]", parent.place);
        let numbered = items.into_iter().enumerate();
        numbered.map(|(index, item)| self.node(item, place(index), parent.depth + 1)).collect()
    }

    fn body(&mut self, parent: &Fields<'_>) -> Result<Node, SyntaxError> {
        self.components(parent).map(Node::Sequence)
    }

    fn node(&mut self, tree: &RawValue, place: String, depth: usize) -> Result<Node, SyntaxError> {
        self.nodes += 1;
        if depth > MAX_NESTING || self.nodes > MAX_NODES {
            let problem =
                format_args!("a workflow has at most {MAX_NODES} parts, nested {MAX_NESTING} deep");
            return Err(SyntaxError::at(&place, problem));
        }
        let members = value::members(tree.get().as_bytes());
        let members = members.ok_or_else(|| SyntaxError::at(&place, "it is not an object"))?;
        let fields = Fields { members, place: place.into(), depth };
        let kind: String = fields.get("type")?;
        self.combinator(&kind, &fields)
    }

    fn combinator(&mut self, kind: &str, fields: &Fields<'_>) -> Result<Node, SyntaxError> {
        let place = Arc::clone(&fields.place);
        let name = || fields.get::<String>("name");
        Ok(match kind {
            "empty" => series([]),
            "action" => {
                let name = FullName::resolve(&name()?, self.owner);
                fields.stage(Work::Action(name.map_err(|error| fields.error(error))?))
            }
            "function" => {
                let function = fields.raw("function")?.get().as_bytes();
                let code = value::member(function, "exec").and_then(|it| value::member(it, "code"));
                let code = code.filter(|code| code.starts_with(b"\""));
                let code = code.ok_or_else(|| fields.error("it has no code"))?;
                fields.stage(Work::Function(Bytes::copy_from_slice(code)))
            }
            "dynamic" => fields.stage(Work::Dynamic),
            "literal" | "value" => {
                let value = fields.raw(VALUE)?.get().to_owned();
                declare(VALUE, value, Node::Apply(Builtin::Load(VALUE.into())))
            }
            "manx.store" => Node::Apply(Builtin::Store(name()?.into())),
            "manx.recall" => Node::Apply(Builtin::Recall(name()?.into())),
            "manx.field" => {
                let wanted = fields.members.contains_key("equals").then(|| fields.get("equals"));
                Node::Apply(Builtin::Field(fields.get("path")?, wanted.transpose()?))
            }
            "sequence" | "seq" => self.body(fields)?,
            "if" | "if_nosave" => {
                let [test, consequent] = self.pair(fields, ["test", "consequent"])?;
                let has_alternate =
                    fields.members.get("alternate").is_some_and(|it| it.get() != "null");
                let alternate =
                    if has_alternate { self.child(fields, "alternate")? } else { series([]) };
                if kind == "if" {
                    let [first, second] =
                        [consequent, alternate].map(|arm| after(load(), mask(arm)));
                    saving(Node::If([deciding(test), first, second].into()))
                } else {
                    Node::If([test, consequent, alternate].into())
                }
            }
            "while" | "dowhile" | "while_nosave" | "dowhile_nosave" => {
                let [test, body] = self.pair(fields, ["test", "body"])?;
                let make = if kind.starts_with("do") { Node::DoWhile } else { Node::While };
                if kind.ends_with("nosave") {
                    make([test, body].into(), place)
                } else {
                    saving_loop(test, body, |parts| make(parts, place))
                }
            }
            "repeat" => {
                let (test, body) = (Node::Apply(Builtin::CountDown), mask(self.body(fields)?));
                fields.counted(saving_loop(test, body, |parts| Node::While(parts, place)))?
            }
            "retry" => {
                let attempt = after(Builtin::Take(PARAMS), mask(retain_catch(self.body(fields)?)));
                let test = Node::Apply(Builtin::CountFailure);
                let attempts = saving_loop(test, attempt, |parts| Node::DoWhile(parts, place));
                let [first, last] =
                    [Builtin::Wrap(PARAMS), Builtin::Take("result")].map(Node::Apply);
                fields.counted(series([first, attempts, last]))?
            }
            "try" => Node::Try(self.pair(fields, ["body", "handler"])?.into()),
            "finally" => Node::Finally(self.pair(fields, ["body", "finalizer"])?.into()),
            "let" => {
                let declared = value::members(fields.raw("declarations")?.get().as_bytes());
                let declared =
                    declared.ok_or_else(|| fields.error("its `declarations` is not an object"))?;
                let variables = declared
                    .into_iter()
                    .map(|(name, it)| (name.into(), it.get().to_owned().into()));
                Node::Let(Some(variables.collect()), self.body(fields)?.into())
            }
            "mask" => mask(self.body(fields)?),
            "retain" => retain(self.body(fields)?),
            "retain_catch" => retain_catch(self.body(fields)?),
            "merge" => series([retain(self.body(fields)?), Node::Apply(Builtin::Merge)]),
            "parallel" | "par" => Node::Parallel(self.components(fields)?, place),
            "map" => Node::Map(self.body(fields)?.into(), place),
            _ => return Err(fields.error(format!("Manx has no combinator `{kind:.60}`"))),
        })
    }
}

pub(super) fn sequence(components: &[FullName]) -> Node {
    let stage = |(index, name): (usize, &FullName)| {
        let (place, work) = (format!("{ROOT}[{index}]").into(), Work::Action(name.clone()));
        Node::Stage(Site { place, work, is_test: false })
    };
    Node::Sequence(components.iter().enumerate().map(stage).collect())
}

pub(super) fn composition(tree: &RawValue, owner: &str) -> Result<Node, SyntaxError> {
    Reader { owner, nodes: 0 }.node(tree, ROOT.into(), 0)
}

/// `{"version": 2, "body": TREE}`
pub(super) fn definition(definition: &RawValue, owner: &str) -> Result<(Form, Node), SyntaxError> {
    let members = value::members(definition.get().as_bytes()).unwrap_or_default();
    let fields = Fields { members, place: "its definition".into(), depth: 0 };
    let form = match fields.get::<u32>("version")? {
        1 => Form::JavaScript,
        2 => Form::Python,
        other => {
            let problem = format_args!("this release reads versions 1 and 2, not {other}");
            return Err(fields.error(problem));
        }
    };
    Ok((form, composition(fields.raw("body")?, owner)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_trees_compile_or_are_refused() {
        let seeds = [
            r#"{"type":"retry","count":2,"components":[{"type":"action","name":"/_/p/a"},{"type":"dynamic"}]}"#,
            r#"{"type":"if","test":{"type":"literal","value":1},"consequent":{"type":"empty"},"alternate":null}"#,
            r#"{"type":"dowhile","test":{"type":"manx.field","path":["a"]},"body":{"type":"map","components":[]}}"#,
            r#"{"type":"let","declarations":{"n":3},"components":[{"type":"function","function":{"exec":{"code":"x"}}}]}"#,
            r#"{"type":"try","body":{"type":"parallel","components":[]},"handler":{"type":"merge","components":[]}}"#,
            r#"{"type":"repeat","count":9,"components":[{"type":"retain","components":[]},{"type":"mask","components":[]}]}"#,
        ];
        manx_mutate::text(&seeds, |text| {
            let tree = serde_json::from_str(text).ok().and_then(|it| composition(it, "guest").ok());
            tree.map(crate::table::Table::of).is_some()
        });
    }
}
