// Package snippets verifies that each Go snippet in the README and the docs is a quotation from a
// compiled file, and that each relative link and anchor has a target.
package snippets
