//! Enforces the import rules of `docs/architecture.md` on the files in `src/`. Unit test code is exempt.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use petgraph::algo::tarjan_scc;
use petgraph::graphmap::DiGraphMap;
use syn::visit::{self, Visit};
use syn::{Attribute, Item, UseTree, Visibility};

/// A module imports only from the layers that follow its own.
const LAYERS: [&str; 15] = [
    "cli",
    "server",
    "frontend",
    "management",
    "backend",
    "upstream",
    "admission",
    "reporting",
    "limiter",
    "store",
    "telemetry",
    "config",
    "error",
    "http",
    "ratelimit",
];

type ItemPath = Vec<String>;

/// The names that one source file declares, imports and refers to.
#[derive(Default)]
struct Module {
    defined_names: BTreeSet<String>,
    imports: BTreeMap<String, ItemPath>,

    /// Every path in the code and in private imports. A re-export alone is no reference.
    references: Vec<ItemPath>,
}

/// Modules by their path from the crate root, such as `crate::store::redis`.
#[derive(Default)]
struct Crate(BTreeMap<String, Module>);

impl Module {
    fn add_imports(&mut self, tree: &UseTree, prefix: &[String], is_reexport: bool) {
        let append =
            |name: &syn::Ident| prefix.iter().cloned().chain((name != "self").then(|| name.to_string())).collect();
        let (name, path): (_, ItemPath) = match tree {
            UseTree::Path(path) => {
                return self.add_imports(&path.tree, &[prefix, &[path.ident.to_string()]].concat(), is_reexport);
            }
            UseTree::Group(group) => return group.items.iter().for_each(|t| self.add_imports(t, prefix, is_reexport)),
            UseTree::Glob(_) => panic!("the glob import of {} hides which names it imports", prefix.join("::")),
            UseTree::Name(name) => (None, append(&name.ident)),
            UseTree::Rename(rename) => (Some(rename.rename.to_string()), append(&rename.ident)),
        };
        self.references.extend((!is_reexport).then(|| path.clone()));
        self.imports.insert(name.unwrap_or_else(|| path[path.len() - 1].clone()), path);
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        let (attributes, name) = match item {
            Item::Const(item) => (&item.attrs, Some(&item.ident)),
            Item::Enum(item) => (&item.attrs, Some(&item.ident)),
            Item::Fn(item) => (&item.attrs, Some(&item.sig.ident)),
            Item::Impl(item) => (&item.attrs, None),
            Item::Mod(item) => (&item.attrs, None),
            Item::Static(item) => (&item.attrs, Some(&item.ident)),
            Item::Struct(item) => (&item.attrs, Some(&item.ident)),
            Item::Trait(item) => (&item.attrs, Some(&item.ident)),
            Item::Type(item) => (&item.attrs, Some(&item.ident)),
            Item::Use(item) if is_test_only(&item.attrs) => return,
            Item::Use(item) => return self.add_imports(&item.tree, &[], !matches!(item.vis, Visibility::Inherited)),
            _ => return,
        };
        if !is_test_only(attributes) {
            self.defined_names.extend(name.map(ToString::to_string));
            visit::visit_item(self, item);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.references.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    /// The path in `pub(super)` is no import.
    fn visit_visibility(&mut self, _: &Visibility) {}
}

fn is_test_only(attributes: &[Attribute]) -> bool {
    let is_test = |attribute: &Attribute| attribute.parse_args::<syn::Ident>().is_ok_and(|name| name == "test");
    attributes.iter().any(|attribute| attribute.path().is_ident("cfg") && is_test(attribute))
}

impl Crate {
    fn parse(read_file: &dyn Fn(&str) -> Option<String>) -> Self {
        let mut parsed = Self::default();
        parsed.add_module("crate", &read_file("lib.rs").unwrap(), read_file);
        parsed
    }

    fn add_module(&mut self, name: &str, source: &str, read_file: &dyn Fn(&str) -> Option<String>) {
        let file = syn::parse_file(source).unwrap_or_else(|error| panic!("cannot parse {name}: {error}"));
        self.0.entry(name.to_owned()).or_default().visit_file(&file);
        for item in &file.items {
            if let Item::Mod(child) = item
                && child.content.is_none()
                && !is_test_only(&child.attrs)
            {
                let child_name = format!("{name}::{}", child.ident);
                let stem = child_name.trim_start_matches("crate::").replace("::", "/");
                let source = read_file(&format!("{stem}.rs")).or_else(|| read_file(&format!("{stem}/mod.rs")));
                self.add_module(&child_name, &source.unwrap(), read_file);
            }
        }
    }

    /// Returns the module that defines the item at `path`, following re-exports, or `None` for another crate's item.
    fn resolve_item(&self, scope: &str, path: &[String]) -> Option<&str> {
        let (scope, module) = self.0.get_key_value(scope)?;
        let (name, rest) = path.split_first()?;
        let child = format!("{scope}::{name}");
        match name.as_str() {
            "crate" => self.resolve_item("crate", rest),
            "self" => self.resolve_item(scope, rest),
            "super" => self.resolve_item(scope.rsplit_once("::")?.0, rest),
            _ if !rest.is_empty() && self.0.contains_key(&child) => self.resolve_item(&child, rest),
            _ if module.defined_names.contains(name) => Some(scope),
            _ => {
                // `use name::name` refers to another crate.
                let import = module.imports.get(name).filter(|import| import[0] != *name)?;
                self.resolve_item(scope, &[import, rest].concat())
            }
        }
    }

    fn build_import_graph(&self) -> DiGraphMap<&str, ()> {
        let edges = self.0.iter().flat_map(|(name, module)| {
            module.references.iter().filter_map(move |path| Some((name.as_str(), self.resolve_item(name, path)?)))
        });
        edges.filter(|(importer, imported)| importer != imported).collect()
    }

    fn find_cycles(&self) -> Vec<BTreeSet<&str>> {
        let components = tarjan_scc(&self.build_import_graph()).into_iter();
        components.filter(|component| component.len() > 1).map(BTreeSet::from_iter).collect()
    }

    fn find_upward_imports(&self) -> Vec<(&str, &str)> {
        let find_layer = |module: &str| {
            let name = module.split("::").nth(1)?;
            Some(LAYERS.iter().position(|layer| *layer == name).unwrap_or_else(|| panic!("{name} is not in LAYERS")))
        };
        let graph = self.build_import_graph();
        let edges = graph.all_edges().map(|(importer, imported, ())| (importer, imported));
        edges.filter(|&(importer, imported)| find_layer(imported) < find_layer(importer)).collect()
    }
}

fn parse_tollgate() -> Crate {
    let source_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    Crate::parse(&|path| std::fs::read_to_string(source_directory.join(path)).ok())
}

#[test]
fn modules_import_only_from_lower_layers() {
    assert_eq!(parse_tollgate().find_upward_imports(), []);
}

#[test]
fn no_file_is_in_an_import_cycle() {
    assert_eq!(parse_tollgate().find_cycles(), []);
}

#[test]
fn violations_are_found_through_reexports_and_inline_paths() {
    let files = BTreeMap::from([
        ("lib.rs", "mod cli; mod store;"),
        ("cli.rs", "pub fn run() { crate::store::open() }"),
        ("store/mod.rs", "mod file; mod unrelated; pub use self::file::open;"),
        ("store/file.rs", "use crate::cli::{self}; pub fn open() { cli::run() }"),
        ("store/unrelated.rs", "use super::open; #[cfg(test)] mod tests { use crate::cli::run; }"),
    ]);
    let parsed = Crate::parse(&|path| files.get(path).map(ToString::to_string));
    assert_eq!(parsed.find_upward_imports(), [("crate::store::file", "crate::cli")]);
    assert_eq!(parsed.find_cycles(), [BTreeSet::from(["crate::cli", "crate::store::file"])]);
}
