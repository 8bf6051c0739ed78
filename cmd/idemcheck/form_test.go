package main

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idemhttp/idem/idemtest"
)

func TestMultipartFormFlags(t *testing.T) {
	var mu sync.Mutex
	var lastID int
	receivedForms := make(map[string]bool)
	url := startServer(t, idemtest.NewAPI(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		parts, err := r.MultipartReader()
		if !assert.NoError(t, err) {
			return
		}
		var form strings.Builder
		for part, err := parts.NextPart(); err == nil; part, err = parts.NextPart() {
			content, _ := io.ReadAll(part)
			fmt.Fprintf(&form, "%s|%s|%s|%s ", part.FormName(), part.FileName(), part.Header.Get("Content-Type"), content)
		}
		mu.Lock()
		defer mu.Unlock()
		receivedForms[form.String()] = true
		lastID++
		fmt.Fprintf(w, `{"id": %d}`, lastID)
	})))
	file := writeTempFile(t, "a\nb")
	result := runCommand(t, "", "-y", url, "-H", "Content-Type: multipart/form-data", "-Famount=1", "-F", "plain=@"+file,
		"--form", `typed=@"`+file+`"; type=text/csv;filename=x.csv`, "-F", "text=<"+file, "-F", `quoted="a;b"`,
		"--form-string", "raw=@x;type=y", "--other-form", "amount=2")

	assert.Equal(t, 0, result.exitCode, result.stdout+result.stderr)
	const commonFields = " plain|file|application/octet-stream|a\nb typed|x.csv|text/csv|a\nb text|||a\nb quoted|||a;b raw|||@x;type=y "
	assert.Equal(t, map[string]bool{"amount|||1" + commonFields: true, "amount|||2" + commonFields: true}, receivedForms)
}

func TestInvalidFormFlagsAreRejected(t *testing.T) {
	url := startServer(t, http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("a request was sent") }))
	for expectedError, args := range map[string][]string{
		"NAME=TEXT":            {"-F", "secret"},
		"no such file":         {"-F", "a=@missing"},
		"cannot be combined":   {"-F", "a=1", "--other-data", "a=2"},
		"requires -F":          {"--other-form", "a=2"},
		"has the same content": {"-F", "a=1", "-F", "b=2", "--other-form", "a=1"},
		"line break":           {"-F", "a=1;type=a\r\nb: c"},
	} {
		result := runCommand(t, "", append(args, "-y", url)...)
		assert.Equal(t, 2, result.exitCode, expectedError)
		assert.Contains(t, result.stderr, expectedError)
		assert.NotContains(t, result.stderr, "secret")
	}
}
