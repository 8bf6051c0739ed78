package snippets

import (
	"io/fs"
	"path"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	codeBlockPattern = regexp.MustCompile("(?s)```.*?```")
	// relativeLinkPattern captures the path and the anchor of a link that has no URL scheme.
	relativeLinkPattern = regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`)
	headingPattern      = regexp.MustCompile(`(?m)^#+ (.+)$`)
	punctuationPattern  = regexp.MustCompile(`[^\pL\pN _-]`)
)

// listAnchors returns the anchors that GitHub generates for the headings of page.
func listAnchors(page string) []string {
	var anchors []string
	for _, heading := range headingPattern.FindAllStringSubmatch(codeBlockPattern.ReplaceAllString(page, ""), -1) {
		words := punctuationPattern.ReplaceAllString(strings.ToLower(heading[1]), "")
		anchors = append(anchors, strings.ReplaceAll(words, " ", "-"))
	}
	return anchors
}

func TestRelativeLinksResolve(t *testing.T) {
	pages := readFiles(t, ".md")
	require.Regexp(t, relativeLinkPattern, pages["README.md"])

	for name, text := range pages {
		for _, link := range relativeLinkPattern.FindAllStringSubmatch(codeBlockPattern.ReplaceAllString(text, ""), -1) {
			target, anchor := name, link[2]
			if link[1] != "" {
				target = path.Join(path.Dir(name), link[1])
			}
			if _, err := fs.Stat(repository, target); err != nil {
				t.Errorf("a link in %s: %v", name, err)
			}
			if page, isPage := pages[target]; isPage && anchor != "" {
				assert.Contains(t, listAnchors(page), anchor, "a link from %s to %s", name, target)
			}
		}
	}
}
