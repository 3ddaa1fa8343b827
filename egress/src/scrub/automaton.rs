//! An Aho-Corasick automaton that is wiped on drop, since its edges spell out the secrets.

use std::collections::VecDeque;

use zeroize::{DefaultIsZeroes, Zeroizing};

/// Stands for a prefix of some pattern.
pub(super) type State = u32;

/// The empty prefix. It is no node's child, so it also marks the end of a list of siblings.
pub(super) const ROOT: State = 0;

pub(super) struct Automaton {
    /// In depth-first order, so a node's first child directly follows it.
    nodes: Zeroizing<Vec<Node>>,
    /// The root's children by byte, because most steps start there.
    first: Zeroizing<Vec<State>>,
}

#[derive(Clone, Copy, Default)]
struct Node {
    byte: u8,
    has_children: bool,
    sibling: State,
    /// The longest proper suffix that is also a prefix of a pattern.
    fallback: State,
    depth: u32,
    /// The length of the longest pattern that ends here, or 0.
    matched: u32,
}

impl DefaultIsZeroes for Node {}

impl Automaton {
    /// The patterns must be sorted, distinct and not empty.
    pub(super) fn new(patterns: &[&[u8]]) -> Self {
        let nodes = trie(patterns);
        let mut automaton = Self { nodes, first: Zeroizing::new(vec![ROOT; 256]) };
        automaton.link();
        automaton
    }

    /// The state after `byte`, and the length of the longest pattern that it completes, or 0.
    ///
    /// The state is always a *proper* prefix, so its depth is just what must be held back.
    pub(super) fn step(&self, state: State, byte: u8) -> (State, usize) {
        let mut state = self.follow(state, byte);
        let matched = self.node(state).matched as usize;
        while state != ROOT && !self.node(state).has_children {
            state = self.node(state).fallback;
        }
        (state, matched)
    }

    pub(super) fn depth(&self, state: State) -> usize {
        self.node(state).depth as usize
    }

    /// Breadth first, because a node's fallback is found through those of shallower nodes.
    fn link(&mut self) {
        let mut queue = VecDeque::from([ROOT]);
        while let Some(parent) = queue.pop_front() {
            let mut child = self.first_child(parent);
            while child != ROOT {
                let Node { byte, sibling, matched, .. } = *self.node(child);
                if parent == ROOT {
                    self.first[usize::from(byte)] = child;
                } else {
                    let fallback = self.follow(self.node(parent).fallback, byte);
                    self.nodes[child as usize].matched = matched.max(self.node(fallback).matched);
                    self.nodes[child as usize].fallback = fallback;
                }
                queue.push_back(child);
                child = sibling;
            }
        }
    }

    fn follow(&self, mut state: State, byte: u8) -> State {
        while state != ROOT {
            let mut child = self.first_child(state);
            while child != ROOT {
                if self.node(child).byte == byte {
                    return child;
                }
                child = self.node(child).sibling;
            }
            state = self.node(state).fallback;
        }
        self.first[usize::from(byte)]
    }

    fn first_child(&self, state: State) -> State {
        if self.node(state).has_children { state + 1 } else { ROOT }
    }

    fn node(&self, state: State) -> &Node {
        &self.nodes[state as usize]
    }
}

fn trie(patterns: &[&[u8]]) -> Zeroizing<Vec<Node>> {
    let shared_with_previous = |index: usize| {
        let previous = index.checked_sub(1).map_or(&[][..], |index| patterns[index]);
        previous.iter().zip(patterns[index]).take_while(|(a, b)| a == b).count()
    };
    let count: usize =
        (0..patterns.len()).map(|index| patterns[index].len() - shared_with_previous(index)).sum();
    let mut nodes = Zeroizing::new(Vec::with_capacity(count + 1));
    nodes.push(Node::default());

    // The nodes of the previous pattern, by depth.
    let mut path = vec![ROOT as usize];
    for (index, pattern) in patterns.iter().enumerate() {
        let shared = shared_with_previous(index);
        if let Some(&previous_sibling) = path.get(shared + 1) {
            nodes[previous_sibling].sibling = nodes.len() as State;
        }
        path.truncate(shared + 1);
        for (offset, &byte) in pattern.iter().enumerate().skip(shared) {
            nodes[path[offset]].has_children = true;
            path.push(nodes.len());
            let depth = offset as u32 + 1;
            let matched = if offset + 1 == pattern.len() { depth } else { 0 };
            nodes.push(Node { byte, depth, matched, ..Node::default() });
        }
    }
    nodes
}
