//! Where divergent lanes meet again: at the branch's immediate post-dominator.

use super::{Instruction, Op};

/// Gives `code.len()`, the exit, to a branch whose sides never meet.
pub fn set_rejoin_points(code: &mut [Instruction]) {
    let exit = code.len();
    let successors: Vec<Vec<usize>> = (code.iter().enumerate())
        .map(|(at, instruction)| {
            let taken = match instruction.op {
                Op::Branch { target, .. } => target,
                Op::Exit | Op::Trap => exit,
                _ => at + 1,
            };
            [taken].into_iter().chain(instruction.guard.map(|_| at + 1)).collect()
        })
        .collect();

    // Cooper, Harvey and Kennedy's dominator algorithm, on the reversed graph.
    let order = postorder_from_exit(&successors);
    let mut rank = vec![0; exit + 1];
    for (position, &node) in order.iter().enumerate() {
        rank[node] = position;
    }
    let mut dominator = vec![None; exit + 1];
    dominator[exit] = Some(exit);
    let mut changed = true;
    while std::mem::take(&mut changed) {
        for &node in order.iter().rev().skip(1) {
            let known = successors[node].iter().copied().filter(|&next| dominator[next].is_some());
            let common = known.reduce(|mut a, mut b| {
                while a != b {
                    let further = if rank[a] < rank[b] { &mut a } else { &mut b };
                    *further = dominator[*further].unwrap_or(exit);
                }
                a
            });
            changed |= std::mem::replace(&mut dominator[node], common) != common;
        }
    }

    for (instruction, dominator) in code.iter_mut().zip(dominator) {
        if let Op::Branch { rejoin, .. } = &mut instruction.op {
            *rejoin = dominator.unwrap_or(exit);
        }
    }
}

fn postorder_from_exit(successors: &[Vec<usize>]) -> Vec<usize> {
    let exit = successors.len();
    let mut unvisited_edges = vec![Vec::new(); exit + 1];
    for (node, nexts) in successors.iter().enumerate() {
        for &next in nexts {
            unvisited_edges[next].push(node);
        }
    }
    let (mut order, mut path, mut seen) = (Vec::new(), vec![exit], vec![false; exit]);
    while let Some(&node) = path.last() {
        match unvisited_edges[node].pop() {
            Some(previous) if !std::mem::replace(&mut seen[previous], true) => path.push(previous),
            Some(_) => {}
            None => order.extend(path.pop()),
        }
    }
    order
}
