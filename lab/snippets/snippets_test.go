package snippets

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var goBlockPattern = regexp.MustCompile("(?s)```go\n(.*?)```")

// normalizeLines removes blank lines and collapses whitespace, because gofmt's alignment depends on
// the surrounding code.
func normalizeLines(text string) string {
	var normalized strings.Builder
	for line := range strings.Lines(text) {
		if words := strings.Fields(line); len(words) > 0 {
			normalized.WriteString("\n" + strings.Join(words, " "))
		}
	}
	return normalized.String() + "\n"
}

var repository = os.DirFS("../..")

// readFiles returns the text of each file in the repository that has extension, by path.
func readFiles(t *testing.T, extension string) map[string]string {
	t.Helper()
	files := map[string]string{}
	require.NoError(t, fs.WalkDir(repository, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if entry.Name() == ".git" && entry.IsDir() || entry.Name() == "testdata" {
			return fs.SkipDir
		}
		if path.Ext(name) != extension {
			return nil
		}
		text, err := fs.ReadFile(repository, name)
		files[name] = string(text)
		return err
	}))
	return files
}

func TestDocsQuoteTheCode(t *testing.T) {
	var code strings.Builder
	for _, text := range readFiles(t, ".go") {
		code.WriteString(normalizeLines(text))
	}
	pages := readFiles(t, ".md")
	require.Regexp(t, goBlockPattern, pages["README.md"])

	for name, text := range pages {
		for _, block := range goBlockPattern.FindAllStringSubmatch(text, -1) {
			for fragment := range strings.SplitSeq(block[1], "// ...\n") {
				if !strings.Contains(code.String(), normalizeLines(fragment)) {
					t.Errorf("%s: no Go file contains\n%s", name, fragment)
				}
			}
		}
	}
}
