package main

import (
	"bytes"
	"cmp"
	"errors"
	"mime"
	"mime/multipart"
	"net/textproto"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// A formField is one part of a multipart form.
type formField struct {
	name, filename, contentType string
	content                     []byte
}

// buildForms returns the bodies that -F and --other-form describe, and their shared Content-Type.
// otherBody is nil without --other-form.
func (f *fileReader) buildForms(args, otherArgs []dataArg) (body, otherBody []byte, contentType string, err error) {
	fields, err := f.parseFields(args)
	if err != nil {
		return nil, nil, "", err
	}
	overrides, err := f.parseFields(otherArgs)
	if err != nil {
		return nil, nil, "", err
	}
	boundary := multipart.NewWriter(nil).Boundary()
	body = encodeForm(fields, boundary)
	if len(overrides) > 0 {
		otherBody = encodeForm(replaceFields(fields, overrides), boundary)
	}
	return body, otherBody, "multipart/form-data; boundary=" + boundary, nil
}

func (f *fileReader) parseFields(args []dataArg) (fields []formField, err error) {
	fields = make([]formField, len(args))
	for i, arg := range args {
		fields[i], err = f.parseField(arg)
		if err != nil {
			return nil, err
		}
	}
	return fields, nil
}

// fieldOptionPattern matches the last ;type= or ;filename= option after a field's value.
var fieldOptionPattern = regexp.MustCompile(`(?is)^(.*);\s*(type|filename)=(.*)$`)

// parseField parses curl's NAME=TEXT, NAME=@FILE (a file upload) or NAME=<FILE (text read from a
// file).
func (f *fileReader) parseField(arg dataArg) (part formField, err error) {
	name, value, ok := strings.Cut(arg.text, "=")
	part.name = strings.TrimSpace(name)
	if !ok || part.name == "" {
		return formField{}, errors.New("a form field must have the format NAME=TEXT or NAME=@FILE")
	}
	if arg.flag == "form-string" {
		part.content = []byte(value)
		return part, nil
	}
	for match := fieldOptionPattern.FindStringSubmatch(value); match != nil; match = fieldOptionPattern.FindStringSubmatch(value) {
		value = match[1]
		if strings.EqualFold(match[2], "type") {
			part.contentType = strings.TrimSpace(match[3])
		} else {
			part.filename = unquote(match[3])
		}
	}
	if strings.ContainsAny(part.contentType, "\r\n") {
		return formField{}, errors.New("a form field's type contains a line break")
	}
	if !strings.HasPrefix(value, "@") && !strings.HasPrefix(value, "<") {
		part.content = []byte(unquote(value))
		return part, nil
	}
	path := unquote(value[1:])
	if value[0] == '@' {
		part.filename = cmp.Or(part.filename, filepath.Base(path))
		part.contentType = cmp.Or(part.contentType, mime.TypeByExtension(filepath.Ext(path)), "application/octet-stream")
	}
	part.content, err = f.readFile(path)
	return part, err
}

var unescape = strings.NewReplacer(`\\`, `\`, `\"`, `"`).Replace

// unquote removes the double quotes that curl allows around a value.
func unquote(s string) string {
	if len(s) >= 2 && s[0] == '"' && s[len(s)-1] == '"' {
		return unescape(s[1 : len(s)-1])
	}
	return s
}

// replaceFields returns fields with overrides applied by name. Overrides are inserted at the index of
// the first field with the same name, or appended if there is none.
func replaceFields(fields, overrides []formField) (replaced []formField) {
	isReplaced := make(map[string]bool)
	for _, f := range slices.Concat(fields, overrides) {
		matchingOverrides := slices.DeleteFunc(slices.Clone(overrides), func(c formField) bool { return c.name != f.name })
		if len(matchingOverrides) == 0 {
			replaced = append(replaced, f)
		} else if !isReplaced[f.name] {
			replaced, isReplaced[f.name] = append(replaced, matchingOverrides...), true
		}
	}
	return replaced
}

// escapeName percent-encodes a field name or filename as curl and browsers do.
var escapeName = strings.NewReplacer(`"`, "%22", "\r", "%0D", "\n", "%0A").Replace

func encodeForm(fields []formField, boundary string) []byte {
	var body bytes.Buffer
	form := multipart.NewWriter(&body)
	_ = form.SetBoundary(boundary) // boundary is valid, and writes to a bytes.Buffer cannot fail
	for _, f := range fields {
		disposition := `form-data; name="` + escapeName(f.name) + `"`
		if f.filename != "" {
			disposition += `; filename="` + escapeName(f.filename) + `"`
		}
		header := textproto.MIMEHeader{"Content-Disposition": {disposition}}
		if f.contentType != "" {
			header.Set("Content-Type", f.contentType)
		}
		part, _ := form.CreatePart(header)
		_, _ = part.Write(f.content)
	}
	_ = form.Close()
	return body.Bytes()
}
