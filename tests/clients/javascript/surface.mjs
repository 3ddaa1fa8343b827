// Notes which public methods of the SDK a story calls, as its type declarations list them.

import { fileURLToPath } from "node:url";

// The TypeScript compiler that the Jupyter kernel brings.
import ts from "@tslab/typescript-for-tslab";

const SDK = fileURLToPath(import.meta.resolve("@alibaba-group/opensandbox"));
const used = new Set();

/** `target`, with calls noted under the declared type `name`. */
export function watch(name, target) {
  return new Proxy(target, {
    get(_, key) {
      const member = target[key];
      if (typeof member !== "function") return member;
      return (...args) => {
        used.add(`${name}.${String(key)}`);
        return member.apply(target, args);
      };
    },
  });
}

/** Of these classes, and of every type that one of their properties has. */
export function unused(...roots) {
  const declarations = SDK.replace(/\.js$/, ".d.ts");
  const program = ts.createProgram([declarations], { types: [], lib: ["lib.es5.d.ts"] });
  const checker = program.getTypeChecker();
  const exported = checker.getExportsOfModule(
    checker.getSymbolAtLocation(program.getSourceFile(declarations)),
  );
  const methods = new Set();

  function visit(declaration) {
    for (const member of declaration.members) {
      if (ts.getCombinedModifierFlags(member) & ts.ModifierFlags.Private) continue;
      if (ts.isMethodDeclaration(member) || ts.isMethodSignature(member)) {
        const isStatic = ts.getCombinedModifierFlags(member) & ts.ModifierFlags.Static;
        methods.add(`${isStatic ? "static " : ""}${declaration.name.text}.${member.name.text}`);
      } else if (ts.isPropertyDeclaration(member)) {
        const declared = checker.getTypeAtLocation(member).symbol?.declarations ?? [];
        declared.filter(ts.isInterfaceDeclaration).filter(isOurs).forEach(visit);
      }
    }
  }
  const isOurs = (node) => !program.isSourceFileDefaultLibrary(node.getSourceFile());

  for (const root of roots) {
    const symbol = exported.find(({ name }) => name === root);
    visit(checker.getDeclaredTypeOfSymbol(symbol).symbol.valueDeclaration);
  }
  return {
    missed: [...methods].filter((method) => !used.has(method)),
    undeclared: [...used].filter((method) => !methods.has(method)),
  };
}
