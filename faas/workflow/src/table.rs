//! The sequence table: a workflow as a flat list of operations.

use std::sync::Arc;

use super::builtin::{Builtin, Variables};
use super::site::Site;
use super::syntax::Node;

/// Numbers are indexes of operations, except that of `Run`, which is the index of a site.
#[derive(Debug)]
pub(crate) enum Op {
    Run(usize),
    Apply(Builtin),
    /// Raises an error that is still in the parameters.
    Inspect,
    Jump(usize),
    /// A jump back, with the place of its loop.
    Repeat(usize, Arc<str>),
    JumpUnless(usize),
    Try {
        catch: usize,
    },
    Let(Option<Variables>),
    /// Ends a `Try` or a `Let`.
    Exit,
    Parallel {
        starts: Vec<usize>,
        join: usize,
        place: Arc<str>,
    },
    Map {
        join: usize,
        place: Arc<str>,
    },
    /// Ends a branch.
    Stop,
}

/// How sites follow one another in time, for dividing a target among them.
#[derive(Debug)]
pub enum Shape {
    Site(usize),
    Series(Vec<Shape>),
    /// Parts that run in parallel, or of which only one runs. Either way the slowest counts.
    Beside(Vec<Shape>),
    Loop(Box<Shape>),
}

#[derive(Debug)]
pub struct Table {
    pub(crate) ops: Vec<Op>,
    pub sites: Vec<Site>,
    pub shape: Shape,
}

impl Table {
    pub(super) fn of(node: Node) -> Self {
        let mut table =
            Self { ops: Vec::new(), sites: Vec::new(), shape: Shape::Series(Vec::new()) };
        table.shape = table.add(node);
        table
    }

    /// The place of the innermost loop that an operation is in.
    pub(super) fn loop_around(&self, index: usize) -> Option<&str> {
        self.ops[index..].iter().find_map(|op| match op {
            Op::Repeat(start, place) if *start <= index => Some(&**place),
            _ => None,
        })
    }

    /// Reserves an operation whose jump target is not known yet.
    fn reserve(&mut self) -> usize {
        self.ops.push(Op::Stop);
        self.ops.len() - 1
    }

    fn add_then(&mut self, node: Node, last: Op) -> Shape {
        let shape = self.add(node);
        self.ops.push(last);
        shape
    }

    fn add_loop(&mut self, first: Vec<Node>, body: Option<Node>, place: Arc<str>) -> Shape {
        let start = self.ops.len();
        let mut parts: Vec<_> = first.into_iter().map(|node| self.add(node)).collect();
        let choice = self.reserve();
        parts.extend(body.map(|body| self.add(body)));
        self.ops.push(Op::Repeat(start, place));
        self.ops[choice] = Op::JumpUnless(self.ops.len());
        Shape::Loop(Shape::Series(parts).into())
    }

    fn add(&mut self, node: Node) -> Shape {
        match node {
            Node::Sequence(nodes) => {
                self.ops.extend(nodes.is_empty().then_some(Op::Inspect));
                Shape::Series(nodes.into_iter().map(|node| self.add(node)).collect())
            }
            Node::Stage(site) => {
                self.ops.push(Op::Run(self.sites.len()));
                self.sites.push(site);
                Shape::Site(self.sites.len() - 1)
            }
            Node::Apply(builtin) => {
                self.ops.push(Op::Apply(builtin));
                Shape::Series(Vec::new())
            }
            Node::If(parts) => {
                let [test, consequent, alternate] = *parts;
                let (test, choice) = (self.add(test), self.reserve());
                let (consequent, jump) = (self.add(consequent), self.reserve());
                self.ops[choice] = Op::JumpUnless(self.ops.len());
                let alternate = self.add(alternate);
                self.ops[jump] = Op::Jump(self.ops.len());
                Shape::Series(vec![test, Shape::Beside(vec![consequent, alternate])])
            }
            Node::While(parts, place) => {
                let [test, body] = *parts;
                self.add_loop(vec![test], Some(body), place)
            }
            Node::DoWhile(parts, place) => {
                let [test, body] = *parts;
                self.add_loop(vec![body, test], None, place)
            }
            Node::Try(parts) => {
                let ([body, handler], start) = (*parts, self.reserve());
                let (body, jump) = (self.add_then(body, Op::Exit), self.reserve());
                self.ops[start] = Op::Try { catch: self.ops.len() };
                let handler = self.add(handler);
                self.ops[jump] = Op::Jump(self.ops.len());
                Shape::Series(vec![body, handler])
            }
            Node::Finally(parts) => {
                let ([body, finalizer], start) = (*parts, self.reserve());
                let body = self.add_then(body, Op::Exit);
                self.ops[start] = Op::Try { catch: self.ops.len() };
                Shape::Series(vec![body, self.add(finalizer)])
            }
            Node::Let(variables, body) => {
                self.ops.push(Op::Let(variables));
                self.add_then(*body, Op::Exit)
            }
            Node::Parallel(branches, place) => {
                let fork = self.reserve();
                let each =
                    branches.into_iter().map(|it| (self.ops.len(), self.add_then(it, Op::Stop)));
                let (starts, shapes) = each.unzip();
                self.ops[fork] = Op::Parallel { starts, join: self.ops.len(), place };
                Shape::Beside(shapes)
            }
            Node::Map(body, place) => {
                let fork = self.reserve();
                let shape = self.add_then(*body, Op::Stop);
                self.ops[fork] = Op::Map { join: self.ops.len(), place };
                shape
            }
        }
    }
}
